"""The ways to run a model: the native CPU runner, the torch runner, `generate` and padded batches."""
