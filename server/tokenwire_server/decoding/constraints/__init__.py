"""Holding a reply to a JSON Schema, a regular expression, choices or a grammar, with llguidance."""
