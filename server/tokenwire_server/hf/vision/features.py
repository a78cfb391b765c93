"""Runs a tower on one image, and places its features in a prompt as the family's decoder wants them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.api.image_inputs import PlacedImage, RopeGrid
from tokenwire_server.hf.vision.families import ImageFamily, image_family


@dataclass(frozen=True)
class Features:
    """A tower's output for one image."""

    values: NDArray[np.float32]  # [tokens, depth, hidden]
    grid: RopeGrid | None

    def placed(self, digest: bytes, positions: NDArray[np.int32], family: ImageFamily) -> PlacedImage:
        if len(positions) != len(self.values):
            raise ValueError(f"the processor wrote {len(positions)} tokens for {len(self.values)} features")
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        whole = [range(run[0], run[-1] + 1) for run in runs] if family.bidirectional else []
        return PlacedImage(digest, positions, self.values, self.grid, whole, family.causal_without_window)


def token_bytes(config: Any) -> int:
    """The size of one token's features."""
    depth = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
    return int(depth * config.get_text_config().hidden_size * torch.float32.itemsize)


@torch.inference_mode()
def run_tower(tower: Any, inputs: Mapping[str, Tensor]) -> Features:
    """`inputs` are the processor's, for one image. Alone, it gives the same bits under any load."""
    config, family = tower.config, image_family(tower.config)
    wanted = inspect.signature(tower.base_model.get_image_features).parameters
    parts = [{name: value for name, value in inputs.items() if name in wanted}]
    if family.tiled and tower.device.type == "cpu":  # one tile's activations stay in the cache
        tiles = range(inputs["pixel_values"].shape[1])
        parts = [{name: value[:, n : n + 1] for name, value in parts[0].items()} for n in tiles]
    values = torch.cat([_features(tower, part) for part in parts]).float().cpu().numpy()
    if not family.rope_sections:
        return Features(values, None)
    _, rows, columns = (inputs["image_grid_thw"][0] // config.vision_config.spatial_merge_size).tolist()
    return Features(values, RopeGrid(rows, columns, family.pair_axes(config)))


def _features(tower: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    if tower.config.model_type == "mistral3":
        side = tower.config.vision_config.patch_size * tower.config.spatial_merge_size
        if inputs["image_sizes"].tolist() == [[side, side]]:  # transformers squeezes a lone token away
            return _features(tower, {name: torch.cat([value, value]) for name, value in inputs.items()})[:1]
    output = tower.base_model.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    joined = (level if isinstance(level, Tensor) else torch.cat(list(level)) for level in levels)
    return torch.stack([level.flatten(0, -2) for level in joined], dim=1)
