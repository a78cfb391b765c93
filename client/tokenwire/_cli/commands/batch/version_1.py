"""What it takes to resume a results file of version 1 with the rows and the columns that it began with."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenwire._cli.rows.row import Row, normal_name

# In version 1, --keep only copied these columns. Now they also apply to the request.
COPIED_ONLY = (
    "input",
    "thinking",
    "reasoning_effort",
    "chat_template_kwargs",
    "continue_final_message",
    "separate_reasoning",
    "max_reasoning_tokens",
    "typical_p",
)
_HEADER_START = b'{"format": "tokenwire-batch", "version": 1, '


def row_count(path: Path) -> int | None:
    """How many rows the run has, if the file is of version 1 and holds a result."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(len(_HEADER_START))
                if start == _HEADER_START and (rest := file.readline()) and file.readline().endswith(b"\n"):
                    return int(json.loads(start + rest)["rows"])
    except (OSError, ValueError, KeyError, TypeError):  # opening it for the run says what is wrong
        pass
    return None


def rows_of(rows: Sequence[Row], count: int) -> Sequence[Row]:
    """The run's rows. Release 0.1.0 left out a prompt that equals the header of a one-column CSV."""
    kept = [row for row in rows if not any(normal_name(str(v)) == name for name, v in row.saved.items())]
    return kept if len(kept) == count else rows
