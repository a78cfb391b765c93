"""The kernels of linear layers: dense, 4-bit, stacked experts and LoRA."""
