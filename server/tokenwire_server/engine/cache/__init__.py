"""The cache managers: KV blocks, sliding-window blocks and recurrent state, each with prefix caching."""
