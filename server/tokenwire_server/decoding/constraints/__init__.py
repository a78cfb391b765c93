"""Constrained decoding with llguidance: JSON Schemas, regular expressions, choices and grammars."""
