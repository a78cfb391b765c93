"""--quantize int8 for a tiled tower on a CPU: 8-bit weights, and inputs that are rounded row by row."""

import logging
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.hf.vision.features import run_tower
from tokenwire_server.hf.vision.onednn import OneDnnLinear
from tokenwire_server.models.tolerances import tolerances

log = logging.getLogger(__name__)


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes, and each row's scale."""
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (rows / scales).round_().to(torch.int8), scales


class Int8Linear(OneDnnLinear):
    """It keeps its float32 weight, for adapters and for the way back."""

    codes: Tensor
    scales: Tensor

    def round_weight(self) -> None:
        for name, value in zip(("codes", "scales"), _rounded(self.weight.detach()), strict=True):
            self.register_buffer(name, value, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        codes, scales = _rounded(input.flatten(0, -2))
        y = torch._int_mm(codes, self.codes.T).float().mul_(scales).mul_(self.scales.T)
        return (y if self.bias is None else y.add_(self.bias)).view(*input.shape[:-1], -1)


def quantize_tower(tower: Any) -> None:
    """Quantize its encoder layers, unless that takes a test tile's features too far from float32's."""
    noise = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1
    tile = torch.nn.functional.interpolate(noise, tower.config.vision_config.image_size, mode="bilinear")

    def features() -> Tensor:
        return torch.from_numpy(run_tower(tower, {"pixel_values": tile[None]}).values)

    expected = features()
    layers: list[Any] = [
        module
        for path, module in tower.named_modules()
        if type(module) is torch.nn.Linear and ".encoder.layers." in path
    ]
    for layer in layers:
        layer.__class__ = Int8Linear
        layer.round_weight()
    distance = ((features() - expected).norm() / expected.norm()).item()
    if distance <= tolerances("int8").answer:
        log.info("the vision tower computes in int8, which moves its features by %.1f%%", 100 * distance)
        return
    log.warning("the vision tower stays in float32: int8 moves its features by %.1f%%", 100 * distance)
    for layer in layers:
        del layer.codes, layer.scales
        layer.__class__ = torch.nn.Linear
