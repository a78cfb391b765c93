"""The table of families in docs/models.md, which tells the tests what path to expect of each."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.support.family_configs import TITLES


class Row(NamedTuple):
    model_types: set
    path: str  # of the model itself
    lora_path: str  # of an all-linear LoRA on it


def _read():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    table = re.search(r"^\| family \|.*?\n\n", manual, re.MULTILINE | re.DOTALL)[0]
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()[2:]]
    return {title: Row(set(re.findall("`(.*?)`", types)), *paths) for title, types, *paths in lines}


ROWS = _read()
ROW_OF = {name: ROWS[title] for title, names in TITLES.items() for name in names}
NATIVE = [name for name, row in ROW_OF.items() if row.path == "native"]
