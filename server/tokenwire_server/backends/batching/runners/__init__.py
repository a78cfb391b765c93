"""Runners turn a batch into logits."""
