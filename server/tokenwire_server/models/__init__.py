"""Finding, loading and describing a model and its adapters."""
