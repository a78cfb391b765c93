"""Quantized weights inside a transformers model."""
