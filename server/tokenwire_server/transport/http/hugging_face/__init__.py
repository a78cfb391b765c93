"""Hugging Face's HTTP API."""
