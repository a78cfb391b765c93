"""The tables of a run."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.harness.results import figure, markdown
from benchmarks.real_work.cell import OURS, PLAIN, Cell, lead, output_tokens
from benchmarks.real_work.tasks import TASKS

_SPEED = (
    "task", "callers", "requests", "lead (rounds' range)", "tokenwire, requests/s", "without speculation",
    "llama.cpp", "its best mode", "its output tokens over ours",
)  # fmt: skip
_WORK = (
    "task", "inputs", "prompt tokens", "reply tokens", "distinct replies", "right: tokenwire", "llama.cpp",
)  # fmt: skip


def _speed_row(name: str, cell: Cell) -> list[str]:
    ours, theirs = cell.turns[OURS], cell.turns[cell.best_peer]
    rounds = [lead([one], [other]) for one, other in zip(ours, theirs, strict=True)]
    return [
        name,
        str(cell.callers),
        str(len(cell.examples)),
        f"{lead(ours, theirs):.2f}x ({min(rounds):.2f}-{max(rounds):.2f})",
        *(figure(cell.requests_per_second(system)) for system in (OURS, PLAIN, cell.best_peer)),
        cell.best_peer,
        f"{output_tokens(theirs) / output_tokens(ours):.2f}",
    ]


def _work_row(name: str, cells: Sequence[Cell]) -> list[str]:
    examples = [example for cell in cells for example in cell.examples]
    ours = [reply for cell in cells for reply in cell.replies(OURS)]
    theirs = [reply for cell in cells for reply in cell.replies(cell.best_peer)]
    right = (
        statistics.fmean(TASKS[name].is_right(r.text, e.answer) for r, e in zip(side, examples, strict=True))
        for side in (ours, theirs)
    )
    return [
        name,
        str(len(examples)),
        f"{statistics.fmean(reply.prompt_tokens for reply in ours):.0f}",
        f"{statistics.fmean(reply.output_tokens for reply in ours):.0f}",
        str(len({reply.text for reply in ours})),
        *(f"{share:.0%}" for share in right),
    ]


def tables(cells: Mapping[str, Sequence[Cell]]) -> str:
    """`cells` is by task. The first table has the speeds, and the second shows what the work was."""
    speed = [_speed_row(name, cell) for name, row in cells.items() for cell in row]
    work = [_work_row(name, row) for name, row in cells.items()]
    return f"{markdown([_SPEED, *speed])}\n\n{markdown([_WORK, *work])}"
