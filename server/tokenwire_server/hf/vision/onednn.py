"""A vision tower's linear layers and attention on oneDNN."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.runners.torch.onednn import product

log = logging.getLogger(__name__)

_ATTENTION = "tokenwire_onednn"
_SIGLIP_MLPS = ("SiglipMLP", "Idefics3VisionMLP", "SmolVLMVisionMLP")
_FEWEST_KEYS = 256  # with fewer, the Python for each head costs more than oneDNN saves
_MOST_SCORES = 2**20  # of one head at a time, so that they stay in the cache


class OneDnnLinear(torch.nn.Linear):
    """Its weight stays an ordinary tensor, which an adapter can read or replace."""

    def forward(self, input: Tensor) -> Tensor:
        return product(input, self.weight, self.bias)


class _FusedMlp(torch.nn.Module):
    """SigLIP's MLP, with its activation inside the first product."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.fc1, self.activation_fn, self.fc2 = plain.fc1, plain.activation_fn, plain.fc2

    def forward(self, x: Tensor) -> Any:
        if self.fc1._forward_hooks:  # a LoRA is added before the activation
            return self.fc2(self.activation_fn(self.fc1(x)))
        return self.fc2(product(x, self.fc1.weight, self.fc1.bias, gelu=True))


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """As transformers' sdpa function, which it leaves short, masked, causal and grouped attention to."""
    causal = options.get("is_causal", getattr(module, "is_causal", True)) is not False
    is_plain = attention_mask is None and not causal and options.get("position_bias") is None
    if not is_plain or query.shape[1] != key.shape[1] or key.shape[2] < _FEWEST_KEYS:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    rows, scale = max(64, _MOST_SCORES // key.shape[2]), options.get("scaling") or query.shape[3] ** -0.5
    heads = (each.contiguous().flatten(0, 1) for each in (query * scale, key, value))
    mixed = []
    for queries, keys, values in zip(*heads, strict=True):
        for part in queries.split(rows):
            scores = product(part, keys)
            # In place, since malloc gives a second buffer of this size back to the system every time.
            mixed.append(product(torch.softmax(scores, -1, out=scores), values.T))
    return torch.cat(mixed).view(*query.shape[:3], -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION, attend)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


def move_to_onednn(model: Any) -> None:
    """Switch the model's layers over, if those agree with torch's own on this machine."""
    try:
        _self_test(model.dtype)
    except Exception as error:  # the operator is private to torch
        log.warning("the vision tower stays on torch's own layers, because oneDNN's failed: %s", error)
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.dtype == model.dtype:
            module.__class__ = OneDnnLinear
    for path, module in list(model.named_modules()):
        is_siglip = type(module).__name__ in _SIGLIP_MLPS and type(module.fc1) is OneDnnLinear
        if is_siglip and module.config.hidden_act == "gelu_pytorch_tanh":
            model.set_submodule(path, _FusedMlp(module))
        elif path.endswith(".embeddings.patch_embedding"):
            # SigLIP transposes this convolution's output, and each layer would copy its input.
            module.to(memory_format=torch.channels_last)
    if model.config.vision_config._attn_implementation == "sdpa":
        model.config.vision_config._attn_implementation = _ATTENTION


@torch.inference_mode()
def _self_test(dtype: torch.dtype) -> None:
    values = torch.randn(3, 1, 2, _FEWEST_KEYS, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    linear = values[0, 0], values[1, 0, 0], values[2, 0, 0, :, 0].contiguous()
    query, key, value = values
    attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)
    for ours, plain in [
        (product(*linear, gelu=True), functional.gelu(functional.linear(*linear), approximate="tanh")),
        (attend(None, query, key, value, None, is_causal=False)[0], attended),
    ]:
        if not (distance := (ours - plain).norm() / plain.norm()) <= tolerances(dtype).kernel:
            raise UnsupportedError(f"a result is off by {distance:.2g}")
