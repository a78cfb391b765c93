"""A vision tower on oneDNN gives the features of transformers' own layers."""

import copy
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support.models.family_configs import FAMILIES
from tokenwire_server.hf.vision import onednn
from tokenwire_server.hf.vision.features import run_tower
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.runners.cpu.build import cpu_features

pytestmark = pytest.mark.skipif("AVX2" not in cpu_features(), reason="it is only used on x86")


def tower_and_tiles(dtype):
    torch.manual_seed(0)
    config = FAMILIES["idefics3"].config()
    config.vision_config.update({"image_size": 128, "initializer_range": 0.1})  # 256 patches
    config.initializer_range = 0.1
    return AutoModelForImageTextToText.from_config(config, dtype=dtype).eval(), torch.randn(1, 2, 3, 128, 128)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
def test_the_features_are_transformers(monkeypatch, dtype, masked):
    if dtype == torch.bfloat16 and "avx512_bf16" not in cpu_features():
        pytest.skip("this CPU has no bfloat16 products")
    monkeypatch.setattr(onednn, "_MOST_SCORES", 100 * 256)  # so that a head's queries come in uneven parts
    plain, tiles = tower_and_tiles(dtype)
    mask = torch.ones(1, 2, 128, 128, dtype=torch.bool)
    mask[..., 96:] = not masked
    inputs = {"pixel_values": tiles, "pixel_attention_mask": mask}
    with torch.inference_mode():
        expected = torch.cat(list(plain.model.get_image_features(**inputs).pooler_output)).flatten(0, -2)
    onednn.move_to_onednn(moved := copy.deepcopy(plain))
    with patch.object(onednn, "product", wraps=onednn.product) as product:
        found = torch.from_numpy(run_tower(moved, inputs).values[:, 0])
    assert (found - expected).norm() / expected.norm() < (
        1e-5 if dtype.itemsize == 4 else tolerances(dtype).kernel
    )
    # For each tile: six linear layers and the connector, and two products for each part of each head.
    assert product.call_count == 2 * (7 + (0 if masked else 2 * 3 * 2))


def test_a_wrong_product_leaves_the_tower_as_it_was(monkeypatch, caplog):
    product, (tower, _) = onednn.product, tower_and_tiles(torch.float32)
    monkeypatch.setattr(onednn, "product", lambda *args, **options: product(*args, **options) * 1.01)
    onednn.move_to_onednn(tower)
    assert "stays on torch's own layers" in caplog.text
    assert not any(isinstance(module, onednn.OneDnnLinear) for module in tower.modules())
