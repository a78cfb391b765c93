"""A caller's input to token ids: chat templates, control tokens, tokenizing and truncation."""
