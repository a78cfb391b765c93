"""The first rank's side of the others, which repeat its runner's calls on their own shards."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.runners.torch.adapters import PlacedAdapter


class Followers:
    """A runner that is alone has none. A `call` is a method of `Follower` in startup/parallel/."""

    count = 0
    loss = ""  # why the ranks are out of step, once they are

    def repeating(self, call: str, *arguments: Any) -> AbstractContextManager[None]:
        """They make the call while the block makes it here. Blocks inside it send nothing more."""
        return nullcontext()

    def ask(self, call: str, *arguments: Any) -> list[Any]:
        """The answer of each, to a call that has no collective."""
        return []

    def place(self, adapter: PlacedAdapter, updates: Updates) -> None:
        """They hold their shards of the adapter for as long as it lives here."""

    def close(self) -> None:
        pass


ALONE = Followers()
