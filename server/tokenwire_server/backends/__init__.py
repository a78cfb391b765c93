"""The ways to compute logits. None of them picks a token or makes text."""
