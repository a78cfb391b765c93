"""The tokenwire client."""
