"""Renders a chat with the model's chat template."""
