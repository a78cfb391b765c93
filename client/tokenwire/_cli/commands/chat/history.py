"""The line editor's input history, kept between chats."""

import os
import tempfile
from itertools import islice
from pathlib import Path

from prompt_toolkit.history import FileHistory

MAX_ENTRIES = 500
_MAX_ENTRY_CHARACTERS = 10_000


class PrivateHistory(FileHistory):
    """A bounded history file that only its owner can read. It is optional, so I/O errors are ignored."""

    def __init__(self) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        self._path = Path(state, "tokenwire", "chat_history")
        super().__init__(self._path)

    def load_history_strings(self) -> list[str]:
        try:
            return list(islice(super().load_history_strings(), MAX_ENTRIES))
        except OSError:
            return []

    def store_string(self, string: str) -> None:
        if len(string) > _MAX_ENTRY_CHARACTERS or string.startswith(" "):
            return
        newest_first = [string, *self.load_history_strings()][:MAX_ENTRIES]
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Write a new file each time: it gets mode 0600, and a kill leaves the old one whole.
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                temporary = Path(folder, self._path.name)
                temporary.touch(0o600)
                for entry in reversed(newest_first):
                    FileHistory(temporary).store_string(entry)
                temporary.replace(self._path)
        except OSError:
            return
