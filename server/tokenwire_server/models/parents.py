"""The folders above a saved model or adapter that belong to the same training run."""

from collections.abc import Iterator
from pathlib import Path

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "chat_template.json")


def run_folders(folder: Path) -> list[Path]:
    """The folders above this one that may hold its tokenizer, template and settings, nearest first.

    A Trainer often saves those once, above its checkpoints. peft saves an adapter that is not called
    "default" in a subfolder, below where the tokenizer is saved.
    """
    parent = folder.resolve().parent
    if (folder / "trainer_state.json").exists():
        return [parent]
    if not (folder / "adapter_config.json").exists():
        return []
    if (parent / "trainer_state.json").exists():
        return [parent, parent.parent]
    return [parent] if any((parent / name).is_file() for name in _TOKENIZER_FILES) else []


def readable_paths(folder: Path) -> Iterator[Path]:
    """The folder, and what may be read from it in the search for a tokenizer, template and settings."""
    yield folder
    yield from (path for path in folder.iterdir() if path.is_file())
    templates = folder / "additional_chat_templates"
    yield templates
    yield from templates.glob("*")
