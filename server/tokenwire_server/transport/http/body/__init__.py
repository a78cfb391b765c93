"""Reads and validates JSON request bodies, for every HTTP API."""
