"""Continuous batching over a paged KV cache: the loop, the scheduler and the cache, without torch."""
