"""The formats of a model's reasoning and tool calls, detected from its chat template."""
