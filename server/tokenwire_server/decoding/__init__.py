"""The decoding policy that every backend shares: prompts, sampling, text and stopping."""
