"""The padded backend: transformers' own class classifies or embeds a batch of inputs in one forward pass."""
