"""The torch runner: stock transformers decoder classes over the paged cache."""
