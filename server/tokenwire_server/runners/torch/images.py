"""Puts a step's image features into a stock model's forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tokenwire_server.engine.image_rows import ImageRows
from tokenwire_server.models import gpu


@contextmanager
def features_applied(model: Any, images: ImageRows | None) -> Iterator[None]:
    """The first features replace their tokens' embeddings. Qwen3-VL adds more after its first layers."""
    with ExitStack() as undo:
        if images:
            modules = [model.get_input_embeddings(), *model.get_decoder().layers]
            for depth, module in enumerate(modules[: images.features.shape[1]]):
                undo.enter_context(module.register_forward_hook(partial(_with_features, images, depth)))
        yield


def _with_features(images: ImageRows, depth: int, _: Any, __: Any, hidden: Tensor) -> Tensor:
    rows = gpu.upload(images.rows.astype(np.int64), hidden.device)
    features = gpu.upload(np.ascontiguousarray(images.features[:, depth]), hidden.device).to(hidden.dtype)
    # Not in place: a fused layer hands on the norm of the very tensor that it returned.
    return (hidden.index_add if depth else hidden.index_copy)(1, rows, features[None])
