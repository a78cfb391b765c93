"""Turns a caller's input into token ids: chat templates, control tokens, tokenizing and truncation."""
