"""The script for a GPU host reports what went wrong, and passes nothing that proves little."""

import os
import subprocess
import sys
from argparse import Namespace

import psutil
import pytest

from benchmarks.gpu.run import Run
from benchmarks.gpu.serving import steady_figures
from scripts.gpu_check.kit import ROOT
from scripts.gpu_check.stages import Stage, run_stages
from tests.support.server import wait_until
from tokenwire._load.figures import Timeline


def python(code, **variables):
    return Stage([sys.executable, "-c", code], variables)


def test_each_result_is_written_before_the_next_stage_and_a_failure_stops_nothing(tmp_path):
    reader = python("import os; print(open(os.environ['FILE']).read())", FILE=str(tmp_path / "summary.txt"))
    outcomes = run_stages({"bad": python("exit('the cause')"), "next": reader}, tmp_path)
    assert outcomes == {"bad": "FAILED with status 1", "next": "passed"}
    assert (tmp_path / "bad.log").read_text() == "the cause\n"
    assert (tmp_path / "next.log").read_text().startswith("bad: FAILED with status 1")


def test_a_stage_that_hangs_is_stopped_and_uses_up_the_time(tmp_path):
    stages = {"hangs": python("import time; time.sleep(600)"), "late": python("")}
    outcomes = run_stages(stages, tmp_path, total_seconds=0.5)
    assert outcomes == {"hangs": "FAILED: it ran out of time", "late": "FAILED: no time was left"}


def test_a_process_that_a_stage_leaves_is_ended(tmp_path):
    run_stages({"leaves": python("import subprocess as s; print(s.Popen(['sleep', '600']).pid)")}, tmp_path)
    left = int((tmp_path / "leaves.log").read_text())

    def has_ended():
        try:
            return psutil.Process(left).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


@pytest.mark.parametrize(
    ("name", "body", "problem"),
    [
        ("test_it", "pass", None),
        ("test_it", "pytest.importorskip('absent')", "test_it was skipped"),
        ("test_it", "log.warning('no CUDA graphs, because x')", "test_it ran with no CUDA graphs, because x"),
        ("test_8_bit", "log.warning('no CUDA graphs, because x')", None),
        ("test_8_bit", "log.warning('no Triton kernels, because x')", "ran with no Triton kernels"),
    ],
)
def test_a_skip_or_a_fallback_fails_the_contract_suite(tmp_path, name, body, problem):
    (folder := tmp_path / "tests" / "contract").mkdir(parents=True)
    source = f"import logging, pytest\nlog = logging.getLogger('server')\ndef {name}(): {body}\n"
    (folder / "test_some.py").write_text(source)
    # Appended, since tests/http would hide Python's own package.
    code = (
        "import sys, os, pytest; sys.path.append(os.environ['PLUGINS']); sys.exit(pytest.main(['-pstrict']))"
    )
    variables = {"PLUGINS": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == bool(problem), done.stdout
    assert (problem or "1 passed") in done.stdout


@pytest.mark.parametrize(
    ("path", "fails"),
    [
        ("Triton kernels and CUDA graphs, which matches the stock model", False),
        ("Triton kernels, which matches the stock model", True),
        ("Triton kernels and CUDA graphs, which matches; no CUDA graphs for prefill, because x", True),
    ],
)
def test_a_fallback_fails_the_benchmark(path, fails):
    run = Run("shape", None, Namespace(device="cuda:0"), [])
    run.check_path("nf4", f"batching on the torch runner with {path}")
    assert bool(run.failures) == fails


def test_steady_figures_leave_out_the_first_burst_and_the_last_callers():
    burst, steady, last = Timeline(0, [7, 8, 10]), Timeline(10, [11, 13, 15]), Timeline(15, [16, 99])
    assert steady_figures([burst, steady, last]) == (2000, 3 / 5, 1000)
