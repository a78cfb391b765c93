"""A model too small to count, with eight LoRAs."""

from pathlib import Path

from benchmarks.gpu.models import save
from benchmarks.gpu.shapes import SavedModel, Shape

_SHAPE = Shape(
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
    vocab_size=300,
)
TOKEN_IDS = range(2, _SHAPE.vocab_size)


def tiny_model(scratch: Path) -> SavedModel:
    if not (model := SavedModel(scratch / "tiny")).stamp.exists():
        save(model, _SHAPE, "cpu")
    return model
