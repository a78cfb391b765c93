"""The functions that `--metric FILE.py:FUNCTION` names, which score a reply against the gold one."""

import copy
import inspect
import math
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from tokenwire._cli.commands.evaluation.measure import FIGURES, Measure

_OTHER_KEYS = ("name", "fingerprint", "tokens", "next", "beyond_noise", "differences")  # of `--json`


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., object]
    takes_row: bool

    def of(self, measure: Measure, row: Mapping[str, Any], place: str) -> float:
        # Copies, so that a function that changes its arguments treats every model alike.
        *pair, extra = copy.deepcopy((measure.reply, measure.gold, {"row": row} if self.takes_row else {}))
        with _users_code(f"--metric {self.name}, on {place}"):
            value = self.function(*pair, **extra)
            if not (isinstance(value, SupportsFloat) and math.isfinite(value)):
                raise TypeError(f"it returned {reprlib.repr(value)}, not a finite number or a bool")
            return float(value)


def load_metrics(flags: Sequence[str]) -> list[Metric]:
    metrics: dict[str, Metric] = {}
    for flag in flags:
        file, _, name = flag.rpartition(":")
        if not (file.endswith(".py") and name.isidentifier()):
            raise ValueError(f"--metric takes FILE.py:FUNCTION, not {flag}")
        if name in (*FIGURES, *_OTHER_KEYS, *metrics):
            raise ValueError(f"--metric {flag}: the report already has the name {name}; rename the function")
        if not (path := Path(file).expanduser()).is_file():
            raise ValueError(f"--metric {flag}: there is no file {file}")
        with _users_code(f"--metric {flag}"):
            function = getattr(_module(path.resolve()), name, None)
        if not callable(function):
            raise ValueError(f"--metric {flag}: {file} has no function {name}")
        signature = inspect.signature(function)
        takes_row = "row" in signature.parameters
        try:
            signature.bind("", "", **({"row": {}} if takes_row else {}))
        except TypeError:
            raise ValueError(f"--metric {flag}: it must take (reply, gold) or (reply, gold, row)") from None
        metrics[name] = Metric(name, function, takes_row)
    return list(metrics.values())


@cache
def _module(path: Path) -> ModuleType:
    """Runs the file once. Its neighbours can be imported, and its own name hides no library."""
    spec = spec_from_file_location(f"tokenwire_metric_{len(sys.modules)}", path)
    assert spec
    assert spec.loader
    sys.path.append(str(path.parent))
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(subject: str) -> Iterator[None]:
    """Keeps what it prints out of the report, and turns its exception into one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = (each for each in frames if each.filename != __file__ and not each.filename.startswith("<"))
        where = next((f" at {each.filename}:{each.lineno}" for each in own), "")
        raise ValueError(f"{subject}: {type(error).__name__}{where}: {error}") from None
