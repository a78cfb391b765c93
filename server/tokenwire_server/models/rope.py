"""Rotary embeddings: their frequencies from a config, their angles, and those that change with length."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.spec import Rope

# Each of these is one set of frequencies, or two for longrope. So is dynamic, up to its trained length.
_SCALED_TYPES = ("linear", "dynamic", "yarn", "llama3", "longrope", "proportional")


def read_rope(config: Any, rotated: int, layer_type: str | None = None, interleaved: bool = False) -> Rope:
    """The rope of a text config, or of one of its layer types, for `rotated` values of each head."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()), interleaved=interleaved)
    if kind not in _SCALED_TYPES:
        raise UnsupportedError(f"it has no rope of type {kind}")

    def scaled(**length: int) -> tuple[tuple[float, ...], float]:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type, **length)
        return tuple(frequencies.tolist()), scale

    if kind != "longrope":
        return Rope(*scaled(), interleaved)
    switch = parameters["original_max_position_embeddings"]
    return Rope(*scaled(), interleaved, scaled(seq_len=switch + 1)[0], switch)


def cos_sin(rope: Rope, rope_positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Both [rows, pairs], rounded as in transformers. `frequencies` is `frequency_table(rope)`.

    `rope_positions` is [rows], or [rows, pairs] for a multimodal rope. Those of a sequence that is past the
    switch are its positions plus the switch.
    """
    positions = rope_positions.reshape(len(rope_positions), -1)
    if rope.switch is None:
        angles = positions.float() * frequencies[0]
    else:
        long = positions >= rope.switch
        angles = (positions - long * rope.switch).float() * torch.where(long, frequencies[1], frequencies[0])
    return angles.cos() * rope.scale, angles.sin() * rope.scale


def frequency_table(rope: Rope) -> Tensor:
    """[1 or 2, pairs]: the frequencies, then any long ones."""
    return torch.tensor([*filter(None, (rope.frequencies, rope.long_frequencies))], dtype=torch.float32)


def changes_within(config: Any, context: int) -> bool:
    """Whether the frequencies depend on a sequence's length. transformers then keeps them in the model."""
    text = config.get_text_config(decoder=True)
    return any(
        (rope.get("rope_type") == "longrope" and context > rope["original_max_position_embeddings"])
        or (rope.get("rope_type") == "dynamic" and context > text.max_position_embeddings)
        for rope in parameters_by_layer_type(text)
    )


def recompute_after(config: Any) -> int | None:
    """The length past which a sequence is computed anew, with LongRoPE's long frequencies.

    Only Phi's `generate` does that. Others go on from keys made with old frequencies, and cannot be batched.
    """
    if config.model_type != "phi3":
        return None
    rope, switch = getattr(config, "rope_parameters", None) or {}, config.original_max_position_embeddings
    agreed = rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] == switch
    return switch if agreed else None


def parameters_by_layer_type(text_config: Any) -> list[dict[str, Any]]:
    """The rope parameters of each layer type, or the one set that all layers share."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
