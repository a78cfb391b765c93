"""Starts each suite's servers and peer, and writes a line of the table as each row ends."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

import torch

from benchmarks.features.connection import connected
from benchmarks.features.measure import Cell, measure
from benchmarks.features.rows import INTERFACES, Row, Suite
from benchmarks.features.suites import SUITES
from benchmarks.harness.results import figure, markdown, markdown_line

_HEADER = ("row", "peer", "peer, ms", "gRPC", "HTTP", "client", "command", "HTTP over gRPC", "difference")
_FLAGS = ("--dtype", "float32", "--speculation", "off", "--threads", str(torch.get_num_threads()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("features")
    names = ", ".join(row.name for suite in SUITES for row in suite.rows)
    help_text = f"names or patterns, such as 'embed/*' or embed/one:int8. The rows are {names}"
    group.add_argument("--rows", nargs="+", default=["*"], help=help_text)
    group.add_argument(
        "--row-seconds", type=float, default=2.5, help="for a row's rounds; it has at least one"
    )


def _name(row: Row, quantize: str) -> str:
    return row.name if quantize == "auto" else f"{row.name}:{quantize}"


def _ratio(cell: Cell | None) -> str:
    """A command's ratio counts its whole process. The second figure takes off that of `tokenwire health`."""
    if cell is None:
        return ""
    if not cell.start_up_seconds:
        return f"{cell.ratio:.2f}x"
    rest = statistics.median(cell.seconds) - statistics.median(cell.start_up_seconds)
    without = f"{statistics.median(cell.peer_seconds) / rest:.2f}x" if rest > 0 else "all start-up"
    return f"{cell.ratio:.2f}x ({without})"


def _figures(cells: Mapping[str, Cell]) -> list[str]:
    peer_seconds = statistics.median(next(iter(cells.values())).peer_seconds)
    http_share = f"{cells['http'].ratio / cells['grpc'].ratio:.2f}x" if "http" in cells else ""
    return [figure(1000 * peer_seconds), *(_ratio(cells.get(name)) for name in INTERFACES), http_share]


def _measured(suite: Suite, options: argparse.Namespace) -> Iterator[tuple[str, float, dict[str, Cell]]]:
    """The name, the tolerance and the cells of each chosen row."""

    def chosen(row: Row) -> Sequence[str]:
        kinds = ("auto", *suite.quantized)
        return [kind for kind in kinds if any(fnmatch(_name(row, kind), each) for each in options.rows)]

    if not (kinds := {kind for row in suite.rows for kind in chosen(row)}):
        return
    model = suite.model if isinstance(suite.model, str) else suite.model(options.peers / "models")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = {kind: connected(model, *_FLAGS, "--quantize", kind, *suite.flags) for kind in kinds}
        starts = {kind: pool.submit(stack.enter_context, server) for kind, server in servers.items()}
        peer = suite.load_peer(model, options.peers / Path(model).name)
        started = {kind: start.result() for kind, start in starts.items()}
        for row in filter(chosen, suite.rows):
            results = measure(row, peer, {kind: started[kind] for kind in chosen(row)}, options.row_seconds)
            for kind, cells in results.items():
                yield _name(row, kind), suite.quantized.get(kind, row.tolerance), cells


def write(options: argparse.Namespace) -> None:
    """Writes features.md and every timing. A suite that fails, or a result that differs, gives status 1."""
    sys.path.append(str(options.peers / "site"))  # not PYTHONPATH, which the servers would inherit
    faults, timings = [], {}
    with (options.out / "features.md").open("w") as page:

        def show(text: str) -> None:
            for file in (page, sys.stdout):
                print(text, file=file, flush=True)

        show(markdown([_HEADER]))
        for suite in SUITES:
            try:
                for name, tolerance, cells in _measured(suite, options):
                    worst = max(cell.difference for cell in cells.values())
                    show(markdown_line([name, suite.peer_name, *_figures(cells), f"{worst:.2g}"]))
                    timings[name] = {interface: asdict(cell) for interface, cell in cells.items()}
                    (options.out / "features.json").write_text(json.dumps(timings))
                    if worst > tolerance:
                        faults.append(f"{name} differs from its peer by {worst:.2g}, over {tolerance}")
            except (Exception, SystemExit) as error:  # the other suites still run
                faults.append(f"the suite of {suite.rows[0].name} failed: {error!r}")
    if faults or not timings:
        raise SystemExit("\n".join(faults) or "--rows matches no row")
