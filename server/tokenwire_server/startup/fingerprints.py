"""The fingerprint that callers see: that of the weights, and of the settings that they are served with."""

from collections.abc import Sequence
from typing import Any

from tokenwire_server.api.pooling import Pooling
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.hf.vision import processor
from tokenwire_server.models.files import fingerprint
from tokenwire_server.models.files.metadata import GenerationMetadata
from tokenwire_server.models.files.source import Source

# The server's settings that change the answer to an unchanged request.
_DECIDING = (
    "system_prompt",
    "chat_template",
    "prompt_template",
    "prompt_as_chat",
    "strip",
    "defaults",
    "fixed",
)


def served_fingerprint(
    weights: str,
    config: Config,
    metadata: ModelMetadata,
    sources: Sequence[Source],
    tokenizer: Any,
    generation: GenerationMetadata,
    pooling: Pooling | None,
) -> str:
    """The fingerprint of the served model, its base or a named adapter. `sources` has its saved files."""
    has_tower = bool(metadata.sources.weights.json("config.json").get("vision_config"))
    settings = {name: value for name, value in generation.settings.items() if value is not None}
    return fingerprint.with_settings(
        weights,
        fingerprint.tokenizer_digest(tokenizer),
        vars(generation) | {"origins": None, "settings": fingerprint.without_provenance(settings)},
        {name: getattr(config, name) for name in _DECIDING},
        pooling,
        pooling and metadata.context_tokens,  # where its inputs are cut
        # A named adapter may pool with the served one's modules.
        pooling and fingerprint.sentence_modules([*sources, *metadata.sources.all]),
        has_tower and processor.read_ahead(sources),
    )
