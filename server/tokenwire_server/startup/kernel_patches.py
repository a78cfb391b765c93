"""Installs a model's kernel patches behind the start-up comparison. One that fails is left out alone."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from tokenwire_server.runners.torch.patches.patch import Patch

# Given a patch's name. It reports what is raised within it as a fallback, and goes on.
Attempt = Callable[[str], AbstractContextManager[None]]


def install_patches(
    patches: Sequence[Patch], compare: Callable[[], None], attempt: Attempt, undo: ExitStack
) -> list[str]:
    """The names of those that pass. Raises what `compare` does if the runner fails without any of them.

    All are first compared together, since as a rule all are right.
    """
    with ExitStack() as together:
        passed = _install_each(patches, lambda: None, attempt, together)
        with suppress(Exception):  # comparing them one by one then finds the cause
            compare()
            undo.push(together.pop_all())
            return [patch.name for patch in passed]
    compare()
    return [patch.name for patch in _install_each(passed, compare, attempt, undo)]


def _install_each(
    patches: Sequence[Patch], compare: Callable[[], None], attempt: Attempt, undo: ExitStack
) -> list[Patch]:
    passed = []
    for patch in patches:
        with attempt(patch.name), ExitStack() as one:
            patch.install(one)
            compare()
            undo.push(one.pop_all())
            passed.append(patch)
    return passed
