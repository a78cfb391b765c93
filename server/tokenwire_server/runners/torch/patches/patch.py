"""A patch, and the one way in which it changes a model, so that all of it can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

FOUR_BIT = "4-bit kernel"


@dataclass(frozen=True)
class Patch:
    name: str
    install: Callable[[ExitStack], None]  # closing the stack undoes it, even if it raised halfway


def override(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `undo` is closed."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
