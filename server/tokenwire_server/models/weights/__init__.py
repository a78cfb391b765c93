"""A model's tensors as plain data: their formats, and reading them from safetensors."""
