"""The causal convolution and the linear recurrence of hybrid models, for a padded group, in float32."""

import torch
from torch import Tensor

from tokenwire_server.runners.torch.states import Group

_CHUNK_TOKENS = 64


def convolve(
    weights: Tensor, bias: Tensor, group: Group, history: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """`weights` are [taps, channels]. The state is the inputs of the last taps - 1 tokens."""
    inputs, length = torch.cat([history, x], dim=1), x.shape[1]
    output = bias
    for tap, weight in enumerate(weights):
        output = torch.addcmul(output, weight, inputs[:, tap : tap + length])
    kept = group.counts[:, None] + torch.arange(history.shape[1], device=x.device)
    return output, inputs.take_along_dim(kept[..., None], dim=1)


def scan(
    delta_rule: bool,
    group: Group,
    state: Tensor,
    values: Tensor,
    queries: Tensor,
    keys: Tensor,
    log_decays: Tensor,
    rates: Tensor,
) -> tuple[Tensor, Tensor]:
    """For each head and token: state = decay * state + key (x) update, and output = query . state.

    The update is rate * value. The delta rule first subtracts from the value what the decayed state recalls
    for the key. Inputs are [sequences, tokens, heads, size], with a size of 1 for the last two.
    """
    # Padding neither decays the state nor adds to it.
    log_decays, rates = (tensor * group.real[..., None, None] for tensor in (log_decays, rates))
    inputs = (values, queries, keys, log_decays, rates)
    outputs = []
    for chunk in zip(*(tensor.transpose(1, 2).split(_CHUNK_TOKENS, dim=2) for tensor in inputs), strict=True):
        output, state = _scan_chunk(delta_rule, state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def _scan_chunk(
    delta_rule: bool,
    state: Tensor,
    values: Tensor,
    queries: Tensor,
    keys: Tensor,
    log_decays: Tensor,
    rates: Tensor,
) -> tuple[Tensor, Tensor]:
    """The chunked form: a chunk's tokens attend to each other, and to the state before them."""
    length = keys.shape[2]
    since_start = log_decays.cumsum(2).exp()
    # [i, j]: the decay from token j to token i. Summed for each j, since a difference of sums loses digits.
    between = log_decays.expand(-1, -1, -1, length).tril(-1).cumsum(2).exp().tril()
    updates = rates * (values - since_start * (keys @ state) if delta_rule else values)
    if delta_rule and length > 1:  # each update also recalls those before it in the chunk
        recalled = rates * between * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(recalled, updates, upper=False, unitriangular=True)
    output = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ updates
    return output, since_start[:, :, -1:] * state + (keys.mT * between[:, :, -1:]) @ updates
