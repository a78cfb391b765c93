"""Finding and loading a checkpoint."""
