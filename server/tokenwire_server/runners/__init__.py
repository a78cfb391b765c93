"""The ways to compute logits: the native CPU runner, the torch runner and `generate`."""
