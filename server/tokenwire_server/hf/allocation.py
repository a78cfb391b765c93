"""Makes transformers give each weight GPU memory of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import modeling_utils


@contextmanager
def weights_allocated_apart() -> Iterator[None]:
    """transformers reserves one block for all weights, and torch can return no part of a block in use.

    The memory of weights that are later joined or quantized would then be lost to the KV cache.
    """
    warm_up = modeling_utils.caching_allocator_warmup
    modeling_utils.caching_allocator_warmup = lambda *_, **__: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = warm_up
