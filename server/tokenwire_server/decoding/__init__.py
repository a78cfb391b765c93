"""Logits to a reply, the same for every backend: sampling, constraints, text and stopping."""
