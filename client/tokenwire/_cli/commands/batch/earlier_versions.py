"""What it takes to resume a results file of version 1 or 2 with the rows and the columns that it began with.

Such a file starts with a header line, and its results are not made uniform.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenwire._cli.rows.row import Row, normal_name
from tokenwire._cli.rows.shapes import REPLY_NAMES

HEADER_START = b'{"format": "tokenwire-batch", '
# In these versions, --keep only copied these columns. Now they also apply to the request.
_COPIED_IN_2 = ("history", *REPLY_NAMES)
_COPIED_IN_1 = (
    *_COPIED_IN_2,
    "input",
    "thinking",
    "reasoning_effort",
    "chat_template_kwargs",
    "continue_final_message",
    "separate_reasoning",
    "max_reasoning_tokens",
    "typical_p",
)


class EarlierRun(NamedTuple):
    version: int
    row_count: int

    @property
    def copied_only(self) -> tuple[str, ...]:
        return _COPIED_IN_1 if self.version == 1 else _COPIED_IN_2

    def rows_of(self, rows: Sequence[Row]) -> Sequence[Row]:
        """The run's rows. Release 0.1.0 left out a prompt that equals the header of a one-column CSV."""
        if len(rows) == self.row_count:
            return rows
        kept = [row for row in rows if not any(normal_name(str(v)) == name for name, v in row.saved.items())]
        return kept if len(kept) == self.row_count else rows


def earlier_run(path: Path) -> EarlierRun | None:
    """The run in the file, if that has a header line and a result."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(len(HEADER_START))
                if start == HEADER_START and (rest := file.readline()) and file.readline().endswith(b"\n"):
                    header = json.loads(start + rest)
                    return EarlierRun(int(header["version"]), int(header["rows"]))
    except (OSError, ValueError, KeyError, TypeError):  # opening it for the run says what is wrong
        pass
    return None
