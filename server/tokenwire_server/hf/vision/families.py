"""The families whose images the batching runners take, and what each one's decoder does with them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenwire_server.api.errors import LoadError
from tokenwire_server.hf.vision.processor import saved_image_settings
from tokenwire_server.models.files.source import Source

_GEMMA4 = ("gemma4", "gemma4_unified")
_GEMMA4_SOFT_TOKENS = 280  # its processor's default


@dataclass(frozen=True)
class ImageFamily:
    """How a family differs from a tower that takes one image, whose features are causal embeddings."""

    rope_sections: tuple[int, int, int] | None = None  # of a multimodal rope, if the config names none
    interleaved_sections: bool = True
    tiled: bool = False  # its tower takes [1, tiles, ...], and no tile sees another
    bidirectional: bool = False
    causal_without_window: bool = False  # only the sliding layers are bidirectional

    def pair_axes(self, config: Any) -> tuple[int, ...]:
        """The axis of each frequency pair of its multimodal rope; see RopeGrid."""
        sections = config.get_text_config().rope_parameters.get("mrope_section", self.rope_sections)
        if not self.interleaved_sections:
            return tuple(axis % 3 for axis, pairs in enumerate(sections) for _ in range(pairs))
        # Pairs take turns at time, row and column, while their sections last.
        return tuple(axis * (turn < sections[axis]) for turn in range(max(sections)) for axis in range(3))


_PLAIN = ImageFamily()
# By the multimodal config's model_type.
BATCHED = {
    "idefics3": ImageFamily(tiled=True),
    "smolvlm": ImageFamily(tiled=True),
    "mistral3": _PLAIN,
    "muse_glimmer": _PLAIN,
    "gemma3": ImageFamily(bidirectional=True),
    "gemma4": ImageFamily(bidirectional=True, causal_without_window=True),
    "gemma4_unified": ImageFamily(bidirectional=True),
    "qwen2_5_vl": ImageFamily(rope_sections=(16, 24, 24), interleaved_sections=False),
    "qwen3_vl": ImageFamily(rope_sections=(24, 20, 20)),
    "qwen3_vl_moe": ImageFamily(rope_sections=(24, 20, 20)),
    "qwen3_5": ImageFamily(rope_sections=(11, 11, 10)),
    "qwen3_5_moe": ImageFamily(rope_sections=(11, 11, 10)),
}


def image_family(config: Any) -> ImageFamily:
    family = BATCHED.get(config.model_type, _PLAIN)
    # Gemma 4's E2B and E4B are causal throughout.
    if config.model_type in _GEMMA4 and config.get_text_config().use_bidirectional_attention != "vision":
        return _PLAIN
    return family


def bidirectional_tokens(config: Any, sources: Sequence[Source]) -> int:
    """The most tokens that an image may have if they all attend to each other, and so share one step."""
    if not image_family(config).bidirectional:
        return 0
    if config.model_type not in _GEMMA4:
        return int(config.mm_tokens_per_image)
    tokens = _GEMMA4_SOFT_TOKENS
    with suppress(LoadError, OSError, TypeError, ValueError):  # the first image reports a faulty processor
        tokens = int(saved_image_settings(sources).get("max_soft_tokens", tokens))
    if config.model_type == "gemma4_unified":  # it attends past the window within an image, and we do not
        return min(tokens, int(config.get_text_config().sliding_window))
    return tokens
