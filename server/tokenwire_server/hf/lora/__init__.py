"""peft adapters: reading them, and applying them to a transformers model."""
