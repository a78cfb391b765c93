"""The benchmarks' load, against a real server on both of its ports."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import psutil
import pytest

from benchmarks.harness.steady_load import Load, LoadError, SteadyFigures, steady_load
from tokenwire._load.figures import Percentiles, Timeline

LOAD = Load(3, seconds=0.2, settle_seconds=0, prompt_tokens=8, new_tokens=8, token_ids=range(10, 200))


@pytest.fixture(params=["grpc", "http"])
def address(request, llama):
    return llama.address if request.param == "grpc" else f"http://{llama.http_address}"


def load_processes():
    return [child for child in psutil.Process().children() if "steady_load" in " ".join(child.cmdline())]


def test_callers_in_several_processes_get_their_tokens(address):
    during = []

    @contextmanager
    def watch():
        during.extend(load_processes())
        yield

    load = replace(LOAD, adapters=("", "team/tuned"), sampling={"temperature": 1, "top_p": 0.9})
    assert steady_load(address, load, watch(), processes=2).tokens
    assert len(during) == 2
    assert not load_processes()


def test_a_refused_call_ends_the_load_with_its_cause(address):
    with pytest.raises(LoadError, match="absent"):
        steady_load(address, replace(LOAD, adapters=("", "absent")))
    assert not load_processes()


def test_equal_loads_send_equal_prompts_and_no_prompt_comes_twice():
    def prompts(load):
        return [tuple(call.prompt) for n in range(load.callers) for call in islice(load.calls(n), 5)]

    assert prompts(LOAD) == prompts(replace(LOAD))
    assert len({*prompts(LOAD), *prompts(replace(LOAD, seed=1))}) == 30


def test_figures_cover_the_window_alone():
    early, steady, late = Timeline(0, [7, 8, 10]), Timeline(10, [11, 13, 17]), Timeline(17, [21, 99])
    figures = SteadyFigures.of([early, steady, late, Timeline(19)], 10, 20, client_busy=0)
    assert (figures.tokens_per_second, figures.mean_between_tokens) == (0.3, 3)
    assert (figures.first_token, figures.between_tokens) == (Percentiles(1, 1), Percentiles(2, 4))
    with pytest.raises(LoadError, match="no reply went on"):
        SteadyFigures.of([early], 10, 20, client_busy=0)
