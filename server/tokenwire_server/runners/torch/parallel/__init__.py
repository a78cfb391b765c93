"""Tensor parallelism: each rank computes its shard of every layer, and the first leads the others."""
