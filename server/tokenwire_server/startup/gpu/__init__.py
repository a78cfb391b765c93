"""Starts the torch runner on a GPU."""
