"""Measures small LoRAs at their tasks, in int8 beside llama.cpp's Q8_0, and writes each round as it ends."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

import tokenwire
from benchmarks.harness.results import figure
from benchmarks.harness.systems import tokenwire_server
from benchmarks.real_work import random_prompts
from benchmarks.real_work.callers import Ask, ask_tokenwire, take_turn
from benchmarks.real_work.cell import OURS, PLAIN, Cell, require_same_bits
from benchmarks.real_work.peer import modes, serve_peer
from benchmarks.real_work.tables import tables
from benchmarks.real_work.tasks import TASKS
from benchmarks.real_work.tasks.task import Example, Task

_BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
_RANDOM = "random-prompts"
_LOGPROB_REQUESTS = 4
_FEWEST_REQUESTS = 4


def _prepared(peers: Path, task: Task) -> tuple[Path, Path]:
    """The adapter's folder and llama.cpp's file, which are made once."""
    adapter, gguf = (peers / "real-work" / task.name / name for name in ("adapter", "q8_0.gguf"))
    if not gguf.exists():
        from benchmarks.real_work import training  # imports torch

        training.train(_BASE, task, adapter)
        training.convert_for_llama_cpp(peers, adapter, gguf)
    return adapter, gguf


def _measure(task: Task, options: argparse.Namespace) -> Iterator[Cell]:
    adapter, gguf = _prepared(options.peers, task)
    unseen = task.unseen_examples()
    with ExitStack() as stack:
        clients = {}
        for name, flags in ((OURS, ()), (PLAIN, ("--speculation", "off"))):
            server = stack.enter_context(tokenwire_server(str(adapter), "--quantize", "int8", *flags))
            clients[name] = stack.enter_context(tokenwire.Client(server.address))
        for callers in options.callers:
            # The peer starts anew with a slot for each caller. A new salt makes tokenwire forget as much.
            ask = partial(ask_tokenwire, cache_salt=str(callers))
            systems: dict[str, Ask] = {name: partial(ask, client, task) for name, client in clients.items()}
            with ExitStack() as peers:
                for mode, each in modes(callers).items():
                    systems[mode] = peers.enter_context(serve_peer(options.peers, gguf, task, callers, each))
                cell = _run_cell(task, systems, unseen, callers, options)
            yield cell

        sample = list(islice(unseen, _LOGPROB_REQUESTS))
        asks = (partial(ask, client, task, top_logprobs=3) for client in clients.values())
        require_same_bits(sample, *(take_turn(each, sample, 1).replies for each in asks))


def _run_cell(
    task: Task, systems: dict[str, Ask], unseen: Iterator[Example], callers: int, options: argparse.Namespace
) -> Cell:
    warm_up = list(islice(unseen, options.warm_up))
    for ask in systems.values():
        take_turn(ask, warm_up, callers)
    cell = Cell(callers)
    for _ in range(options.rounds):
        examples = list(islice(unseen, max(_FEWEST_REQUESTS, options.requests_a_caller * callers)))
        turns = cell.run_round(systems, examples)
        times = "; ".join(f"{name} {figure(turn.seconds)} s" for name, turn in turns.items())
        print(f"{task.name}, {len(examples)} requests from {callers}: {times}", file=sys.stderr)
    return cell


def _log_line(task: str, cell: Cell) -> str:
    seconds = {name: [turn.seconds for turn in turns] for name, turns in cell.turns.items()}
    replies = {name: [reply.text for reply in cell.replies(name)] for name in cell.turns if name != PLAIN}
    inputs = [example.text for example in cell.examples]
    return json.dumps(
        {"task": task, "callers": cell.callers, "seconds": seconds, "inputs": inputs, "replies": replies}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder that prepare_peers filled")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, _RANDOM], default=[*TASKS, _RANDOM])
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests-a-caller", type=int, default=1, help="in a round")
    parser.add_argument("--warm-up", type=int, default=8, help="the requests before a cell is timed")
    parser.add_argument("--random-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-seconds", type=float, default=25, help="for each number of callers")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    cells: dict[str, list[Cell]] = {}
    for name in filter(TASKS.__contains__, options.tasks):
        for cell in _measure(TASKS[name], options):
            cells.setdefault(name, []).append(cell)
            (options.out / "real-work.md").write_text(tables(cells) + "\n")
            lines = (_log_line(task, each) + "\n" for task, row in cells.items() for each in row)
            (options.out / "real-work.jsonl").write_text("".join(lines))
    if cells:
        print(tables(cells), end="\n\n", flush=True)
    if _RANDOM in options.tasks:
        with (options.out / f"{_RANDOM}.md").open("w") as file:
            for line in random_prompts.table_lines(
                options.random_model, options.callers, options.random_seconds
            ):
                for stream in (file, sys.stdout):
                    print(line, file=stream, flush=True)


if __name__ == "__main__":
    main()
