"""`tokenwire eval`: compares a base and its adapters on held-out data."""
