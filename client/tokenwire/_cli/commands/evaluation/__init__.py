"""`tokenwire eval`: compares checkpoints on held-out data."""
