"""The folders above a saved model or adapter that belong to the same training run."""

from collections.abc import Iterator
from pathlib import Path

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "chat_template.json")


def run_folders(folder: Path) -> list[Path]:
    """The folders above this one that may hold its tokenizer, template and settings, nearest first.

    A Trainer often saves those once, above its checkpoints. peft saves an adapter that is not called
    "default" in a subfolder, below where the tokenizer is saved.
    """
    if found := trainer_folders(folder):
        return found
    parent = folder.resolve().parent
    has_parts = any((parent / name).is_file() for name in _TOKENIZER_FILES)
    return [parent] if has_parts and (folder / "adapter_config.json").exists() else []


def trainer_folders(folder: Path) -> list[Path]:
    """Those of the run's folders that a Trainer's state vouches for. Any other may be a stranger's."""
    parent = folder.resolve().parent
    if (folder / "trainer_state.json").exists():
        return [parent]
    if (folder / "adapter_config.json").exists() and (parent / "trainer_state.json").exists():
        return [parent, parent.parent]
    return []


def readable_paths(folder: Path) -> Iterator[Path]:
    """The folder, and what may be read from it in the search for a tokenizer, template and settings."""
    yield folder
    yield from (path for path in folder.iterdir() if path.is_file())
    templates = folder / "additional_chat_templates"
    yield templates
    yield from templates.glob("*")
