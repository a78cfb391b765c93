"""Measures each server under the same steady loads, the loads that have a target first."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import chain

from benchmarks.gpu import servers
from benchmarks.gpu.card import Card, idle_share
from benchmarks.gpu.options import (
    FP8_SERVERS,
    OURS_BFLOAT16,
    OURS_DRAFTING,
    OURS_NF4,
    PEER_BFLOAT16,
    PEER_NF4,
    saved_model,
    shape_of,
)
from benchmarks.gpu.run import CheckError, Run
from benchmarks.gpu.servers import Server
from benchmarks.gpu.shapes import CONTEXT
from benchmarks.gpu.summary import COPY, GREEDY, Figure, summary
from benchmarks.harness.steady_load import Load, steady_load

# The servers of a wave start side by side, since vLLM compiles for minutes and mostly on the host. They are
# then measured one at a time, while the others idle. An 80 GB card holds three of 8B, or one of 70B.
_WAVES = ((OURS_NF4, PEER_NF4, PEER_BFLOAT16), (OURS_BFLOAT16, OURS_DRAFTING), FP8_SERVERS)
_NF4_WAVES = ((OURS_NF4,), (PEER_NF4,))
# What the time limit keeps for a later wave to start, and for a server's greedy loads.
_START_SECONDS, _GREEDY_SECONDS = 60, 25
_TOP_P = {"temperature": 1, "top_k": 0, "top_p": 0.9}
_LONG_CALLERS, _COPYING_CALLERS = 4, 8
_DRAFTING_CALLERS = 64
_SPARE_IDS = 512  # above those of the prompts, for a reply to count up into
_TRIES = 3


def serving(run: Run) -> None:
    run.make_model()
    card = None
    if run.options.device == "cuda":
        with run.attempt("reading the card"):
            card = Card()
            run.say(f"On {card.name}.")
    planned = _NF4_WAVES if shape_of(run.options).is_nf4 else _WAVES
    waves = [chosen for wave in planned if (chosen := [n for n in wave if n in run.options.servers])]
    figures: list[Figure] = []
    try:
        for index, wave in enumerate(waves):
            later = waves[index + 1 :]
            deadline, servers_later = run.deadline - _START_SECONDS * len(later), sum(map(len, later))
            with ExitStack() as stack:
                stacks = {name: stack.enter_context(ExitStack()) for name in wave}
                ready = _start(run, stacks, deadline - _GREEDY_SECONDS * (len(wave) + servers_later))
                for number, server in enumerate(ready):
                    now = time.monotonic()
                    left = [*(each.name for each in ready[number:]), *chain(*later)]
                    counts = [1 + len(_loads(run, name)) for name in left]  # with the warm-up
                    share = (deadline - now) * counts[0] / sum(counts)
                    with stacks[server.name], run.attempt(server.name):
                        _measure(replace(run, deadline=now + share), server, card, figures)
    finally:
        run.say(summary(figures))


def _start(run: Run, stacks: dict[str, ExitStack], deadline: float) -> list[Server]:
    """The servers that got ready. None is still starting, which would disturb a measurement."""
    started, ready = [], []
    for name, stack in stacks.items():
        with run.attempt(f"starting {name}"):
            started.append(servers.start(name, run, stack))
    starting = list(started)
    while starting:
        time.sleep(0.2)
        for server in list(starting):
            try:
                if not server.is_ready(deadline):
                    continue
                ready.append(server)
            except Exception as error:
                run.fail(f"starting {server.name}: {error}")
                stacks[server.name].close()
            starting.remove(server)
    return sorted(ready, key=started.index)


def _loads(run: Run, server: str) -> list[tuple[str, Load]]:
    options = run.options
    token_ids = range(2, shape_of(options).vocab_size - _SPARE_IDS)
    base = Load(1, options.seconds, adapters=tuple(saved_model(options).loras), token_ids=token_ids)
    long_prompt = CONTEXT - base.new_tokens * 3 // 2
    if options.tiny:
        base, long_prompt = replace(base, settle_seconds=0, prompt_tokens=16, new_tokens=8), 64

    def loads(kind: str, load: Load, most: float = math.inf) -> list[tuple[str, Load]]:
        return [(kind, replace(load, callers=callers)) for callers in options.streams if callers <= most]

    copying, sampled = (
        loads(COPY, replace(base, copies=True), _COPYING_CALLERS),
        replace(base, sampling=_TOP_P),
    )
    if server == OURS_DRAFTING:  # sampled replies are unpredictable, and show what drafting then costs
        return [*copying, *loads("top-p", sampled, _DRAFTING_CALLERS)]
    return [
        *loads(GREEDY, base),
        *(copying if server == OURS_BFLOAT16 else []),
        *loads("top-p", sampled),
        ("long", replace(base, callers=min(_LONG_CALLERS, max(options.streams)), prompt_tokens=long_prompt)),
    ]


def _measure(run: Run, server: Server, card: Card | None, figures: list[Figure]) -> None:
    loads = _loads(run, server.name)
    if not loads:
        raise CheckError(f"it is measured with up to {_DRAFTING_CALLERS} callers; see --streams")
    # vLLM moves an adapter to the card, and compiles its sampling kernels, on first use.
    warm_up = replace(loads[0][1], callers=min(64, max(run.options.streams)), sampling=_TOP_P, seed=-1)
    with run.attempt(f"{server.name}, warming up"):
        steady_load(
            server.address, replace(warm_up, copies=False, seconds=0, ramp_seconds=run.seconds_left / 2)
        )
    for index, (kind, load) in enumerate(loads):
        if server.has_ended:
            raise CheckError(f"it ended under load\n{server.end_of_log()}")
        if _spare_seconds(run, load) < 1:
            raise CheckError(f"no time was left for {_names(loads[index:])}")
        with run.attempt(f"{server.name}, {_names([(kind, load)])}"):
            figure = _figure(run, server, card, kind, load)
            figures.append(figure)
            setting = {"card": card and card.name, "model": saved_model(run.options).root.name}
            run.append("figures.jsonl", json.dumps(setting | asdict(figure)))
            run.say(str(figure))


def _figure(run: Run, server: Server, card: Card | None, kind: str, load: Load) -> Figure:
    """A window in which the server compiled a kernel is no steady state, and is measured again."""
    samples: list[int] = []
    compilations: list[int] = []

    @contextmanager
    def watch() -> Iterator[None]:
        samples.clear()
        with card.sampled(samples) if card else nullcontext():
            before = server.compilations()
            yield
        compilations.append(server.compilations() - before)

    for seed in range(_TRIES):
        this_try = replace(load, seed=seed, ramp_seconds=_spare_seconds(run, load))
        measured = steady_load(server.address, this_try, watch())
        if not compilations[-1] or _spare_seconds(run, load) < 1:
            break
    if compilations[-1]:
        run.fail(f"{server.name} compiled kernels during {_names([(kind, load)])}, so that figure is too low")
    return Figure.of(server.name, server.version, kind, load.callers, measured, idle_share(samples))


def _spare_seconds(run: Run, load: Load) -> float:
    return run.seconds_left - load.settle_seconds - load.seconds


def _names(loads: Sequence[tuple[str, Load]]) -> str:
    return ", ".join(f"{kind} at {load.callers}" for kind, load in loads)
