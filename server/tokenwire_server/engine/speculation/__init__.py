"""Speculative decoding: draft tokens from prompt lookup or from a draft model."""
