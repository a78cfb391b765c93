"""Builds a model's own processor for images alone. Its video part would need torchvision."""

import copy
import inspect
import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.files.source import Source

_FILES = ("processor_config.json", "preprocessor_config.json")


def read_ahead(sources: Sequence[Source]) -> list[bytes]:
    """Read the saved settings now, since their files may be gone by the first image."""
    found = []
    for source in sources:
        for name in _FILES:
            with suppress(OSError):  # text can still be served, and the first image reports the fault
                found.append(source.read_spare(name))
    return list(filter(None, found))


def saved_image_settings(sources: Sequence[Source]) -> dict[str, Any]:
    """The image processor's settings, from the nearest source that has them."""
    for source in sources:
        if settings := source.json(_FILES[0]).get("image_processor") or source.json(_FILES[1]):
            return dict(settings)
    raise LoadError(f"the model has no {_FILES[1]}; save its processor beside it")


def load_processor(sources: Sequence[Source], tokenizer: Any, model_config: Any) -> Any:
    """The processor, with the settings of the nearest source that has each part."""
    # Without torchvision, transformers 5.17 exports only a placeholder under this name.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    settings: dict[str, Any] = next(filter(None, (source.json(_FILES[0]) for source in sources)), {})
    image_settings = saved_image_settings(sources)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILES[1]).write_text(json.dumps(image_settings))
        image_processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

    name = settings.get("processor_class") or image_settings.get("processor_class")
    saved_class: Any = (
        getattr(transformers, name) if name else transformers.PROCESSOR_MAPPING[type(model_config)]
    )
    # Requests are using the tokenizer, and some processors add tokens that a saved one has already.
    tokenizer = copy.copy(tokenizer)
    vars(tokenizer)["add_special_tokens"] = lambda *_, **__: 0
    parts = dict.fromkeys(saved_class.get_attributes()) | {
        "image_processor": image_processor,
        "tokenizer": tokenizer,
    }
    known = inspect.signature(saved_class).parameters
    # transformers finds a processor's defaults by its name and module.
    members = {"__module__": saved_class.__module__, "check_argument_for_proper_class": lambda *_: None}
    return type(saved_class.__name__, (saved_class,), members)(
        **{k: v for k, v in settings.items() if k in known} | parts
    )


def largest_copy(image_processor: Any, width: int, height: int) -> int:
    """The pixels of a picture's largest copy. Some processors enlarge a narrow one without a bound."""
    short, long = sorted((width, height))
    if getattr(image_processor, "do_pad", False) and hasattr(image_processor, "pad_to_square"):
        return long * long
    size = getattr(image_processor, "size", None) or {}
    edge = 0 if size.get("longest_edge") else size.get("shortest_edge") or 0
    return max(width * height, edge * edge * long // short)
