"""The shapes that are measured, and where a random model of one is kept."""

from dataclasses import dataclass
from pathlib import Path

CONTEXT = 8192
LORAS, LORA_RANK = 8, 16
_CACHED_TOKENS = 65536  # 256 callers hold about 52,000


@dataclass(frozen=True)
class Shape:
    """A Llama. Its fields without a default have the names of config.json."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    is_nf4: bool = False  # saved already quantized, and so served in nf4 alone

    @property
    def kv_cache_bytes(self) -> int:
        head_bytes = 2 * self.hidden_size // self.num_attention_heads
        return _CACHED_TOKENS * self.num_hidden_layers * 2 * self.num_key_value_heads * head_bytes

    def tiny(self) -> "Shape":
        return Shape(128, 256, 2, 2, 1, 1024, self.is_nf4)


SHAPES = {
    "llama-3.1-8b": Shape(4096, 14336, 32, 32, 8, 128256),
    "llama-3.1-70b": Shape(8192, 28672, 80, 64, 8, 128256, is_nf4=True),
}


@dataclass(frozen=True)
class SavedModel:
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / "model"

    @property
    def loras(self) -> dict[str, Path]:
        return {name: self.root / name for name in (f"lora-{number}" for number in range(LORAS))}

    @property
    def stamp(self) -> Path:
        """Written last, so that a model that was cut short is made again."""
        return self.root / "complete"
