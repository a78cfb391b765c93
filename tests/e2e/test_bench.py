"""`tokenwire bench` against a real server."""

import json

import pytest

from tests.support.processes import BIN, run
from tests.support.server import Server, wait_until
from tokenwire._load.figures import Figures, Percentiles, Timeline


@pytest.fixture(scope="module")
def server(checkpoints):
    with Server(checkpoints["llama"], "--max-running", 2, "--max-queued", 2) as started:
        yield started


def bench(server, *flags):
    workload = ["--prompt-tokens", 20, "--max-new-tokens", 5]
    return run(BIN / "tokenwire", "bench", "--address", server.address, *workload, *flags)


def test_a_sweep_as_json(server):
    with server.steps() as steps:
        result = bench(server, "--concurrency", 1, 4, "--json")
        wait_until(lambda: steps.submitted >= 1 + 4 + 16)  # a job may end before it is counted
    assert (result.returncode, result.stderr) == (0, "")
    loads = json.loads(result.stdout)["loads"]
    assert [(load["concurrency"], load["figures"]["completed"]) for load in loads] == [(1, 4), (4, 16)]
    assert steps.submitted == 1 + 4 + 16
    for figures in (load["figures"] for load in loads):
        assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(5 * figures["completed"])
        assert 0 < figures["first_token_seconds"]["p50"] <= figures["first_token_seconds"]["p99"]


def test_an_arrival_rate_as_a_table_that_counts_refusals(server):
    result = bench(server, "--rate", 10000, "--requests", 60, "--max-new-tokens", 200)
    rate, done, failed = result.stdout.splitlines()[-1].split()[:3]
    assert (rate, int(done) + int(failed), result.returncode) == ("10000", 60, 1)
    assert result.stderr == f"tokenwire: calls failed: {failed} with RESOURCE_EXHAUSTED\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rate", "nan"], "expected a number"),
        (["--concurrency", 0], "from 1 to 4096"),
        (["--concurrency", 2, "--rate", 1], "not allowed with"),
        (["--concurrency", 8, "--requests", 4], "cannot keep 8 calls open"),
        (["--max-new-tokens", 250], "do not fit"),
        (["--adapter", "absent"], "NOT_FOUND"),
    ],
)
def test_a_mistake_is_one_line(server, flags, cause):
    result = bench(server, *flags)
    assert (result.returncode > 0, result.stdout) == (True, "")
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_figures_count_completed_calls_only():
    timelines = [Timeline(0, [1, 2, 2, 6]), Timeline(1, [4, 5]), Timeline(0, [9], "INTERNAL")]
    assert Figures.of(timelines, seconds=2) == Figures(
        2, {"INTERNAL": 1}, 2, 3, 1, Percentiles(1, 3), Percentiles(1, 4)
    )
