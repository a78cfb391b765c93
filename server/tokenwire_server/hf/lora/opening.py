"""Opens a saved adapter, with its config as peft reads it."""

import hashlib
import inspect
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Head
from tokenwire_server.models.files import formats
from tokenwire_server.models.files.source import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES, Source
from tokenwire_server.models.files.weight_files import parse_tensors
from tokenwire_server.models.lora.files import TASK_TYPES, AdapterFiles, check_size
from tokenwire_server.models.weights.bnb import bitsandbytes
from tokenwire_server.models.weights.safetensors import changed_error

# These initialisers rewrote the base from training data or with a random SVD, neither of which is saved.
_UNREPEATABLE_INITIALISERS = ("lora_ga", "corda", "pissa_niter_")


def open_adapter(source: Source, head: Head = "generate", max_bytes: int | None = None) -> AdapterFiles:
    """Read an adapter, and refuse one that the installed peft cannot run as it was trained."""
    with suppress(ModuleNotFoundError):  # an adapter does not need it
        bitsandbytes()
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    # unsloth adds notes on how it trained.
    settings = {name: v for name, v in source.json(ADAPTER_CONFIG).items() if not name.startswith("unsloth_")}
    if not settings:
        raise LoadError(f"{source.location!r} has no {ADAPTER_CONFIG}, so it is not a saved adapter")
    formats.check_adapter(source.location, settings)
    kind: Any = PEFT_TYPE_TO_CONFIG_MAPPING.get(settings.get("peft_type", ""))
    if kind is None:
        raise LoadError(f"the installed peft does not know the peft_type {settings.get('peft_type')!r}")
    known = inspect.signature(kind).parameters
    # peft would warn and go on, giving answers that the adapter never gave.
    if unknown := [name for name, value in settings.items() if name not in known and value]:
        raise LoadError(f"{ADAPTER_CONFIG} sets {', '.join(unknown)}, which the installed peft does not know")
    if (trained_for := settings.get("task_type")) and TASK_TYPES.get(trained_for) != head:
        task = "classify tokens" if head == "tag" else head
        raise LoadError(f"the adapter was trained for {trained_for}, and the server's task is to {task}")
    if (initialiser := str(settings.get("init_lora_weights"))).startswith(_UNREPEATABLE_INITIALISERS):
        raise LoadError(
            f"the initialiser {initialiser} changed the base in a way that peft cannot repeat; convert it to "
            "plain LoRA, by saving it with path_initial_model_for_weight_conversion"
        )
    weights = source.file(*ADAPTER_WEIGHT_FILES)
    if weights is None:
        raise LoadError(f"{source.location!r} has no {ADAPTER_WEIGHT_FILES[0]}")
    config = kind(**{name: value for name, value in settings.items() if name in known})
    data = _read_once(weights, max_bytes)
    saved = parse_tensors(weights.name, data)
    return AdapterFiles(source, settings, config, weights, hashlib.sha256(data).hexdigest(), saved)


def _read_once(path: Path, max_bytes: int | None) -> bytes:
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        check_size(before.st_size, max_bytes, "on disk")
        data = file.read(before.st_size)
        after = os.fstat(file.fileno())
    if (len(data), before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise changed_error(path)
    return data
