"""A checkpoint's files: finding them, fetching them, and reading its tokenizer and settings."""
