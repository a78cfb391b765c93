"""What serves a model on transformers' own classes."""
