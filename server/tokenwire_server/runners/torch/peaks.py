"""Measures how large a decoder's activations get, which tells whether float16 can hold them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.operations import Residual
from tokenwire_server.runners.torch.runner import TorchModel


@torch.inference_mode()
def largest_activation(decoder: TorchModel, tokens: Sequence[int]) -> float:
    """The largest magnitude in the residual stream and linear layers' inputs and outputs, or NaN."""
    peaks: list[Tensor] = []

    def note(*tensors: Tensor) -> None:
        peaks.extend(tensor.abs().max().float().cpu() for tensor in tensors)

    class Noting(ForwardContext):
        def adapt(
            self,
            outputs: Mapping[str, Tensor],
            inputs: Tensor,
            is_head: bool = False,
            experts: Tensor | None = None,
        ) -> None:
            note(inputs, *outputs.values())

        def add_and_norm(self, residual: Residual, hidden: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
            note(*(results := residual(hidden, branch)))
            return results

    blocks = blocks_for(len(tokens))
    context = Noting(Batch.of([Span(tokens, 0, range(blocks), 1)]))
    context.adapted_paths = decoder.layers()
    token_ids, positions = (
        torch.tensor(each, device=decoder.device) for each in (tokens, range(len(tokens)))
    )
    decoder.forward(token_ids, positions, context, PagedCache(blocks, 2, blocks), positions[-1:])
    return float(torch.stack(peaks).max())
