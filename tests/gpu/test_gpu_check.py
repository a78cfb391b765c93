"""The check for a GPU host keeps its figures, says what went wrong, and passes nothing that proves little."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import islice

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu import four_bit_sweep, models, servers, serving
from benchmarks.gpu.card import idle_share
from benchmarks.gpu.options import FP8_SERVERS, SERVERS, read_options, saved_model
from benchmarks.gpu.run import CheckError, Run
from benchmarks.gpu.shapes import SHAPES, SavedModel
from benchmarks.gpu.summary import Figure, summary
from benchmarks.harness.steady_load import Load, LoadError, SteadyFigures
from scripts.gpu_check.kit import ROOT
from tests.support.devices import DEVICE
from tests.support.server import PATIENCE, wait_until
from tokenwire._load.figures import Percentiles

FIGURES = 4 * 9 + 2 + 5  # nine of most servers, two more of our bfloat16, and five with drafts


def new_run(folder, *flags, seconds=PATIENCE):
    return Run(read_options([f"--out={folder}", f"--models={folder}", *flags]), time.monotonic() + seconds)


class Bench:
    """Stands in for the servers and the load, on a clock that only they advance."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.now = folder, 0
        self.start_seconds, self.load_seconds = dict.fromkeys(SERVERS + FP8_SERVERS, 50), 4
        self.failing, self.compiling, self.processes, self.loads = None, {}, {}, []
        bench = self

        class Server(servers.Server):
            def _command(self):
                self.address = self.name
                return ["sleep", "600"], {}

            def _probe(self):
                bench.processes[self.name] = self._process
                if bench.now >= self._started + bench.start_seconds[self.name]:
                    self.version = "1.2"

        for module in ("run", "servers", "serving"):
            monkeypatch.setattr(f"benchmarks.gpu.{module}.time", self)
        monkeypatch.setattr(servers, "start", Server)
        monkeypatch.setattr(serving, "steady_load", self.steady_load)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def steady_load(self, address, load, watch=None):
        self.now += self.load_seconds
        self.loads.append((address, load, len(self.figures())))
        with watch or nullcontext(), (self.folder / f"{address}.log").open("a") as log:
            if load.seed in self.compiling.get((address, load.prompt_tokens), ()):
                print("Triton kernel JIT compilation during inference: _lora_shrink_kernel", file=log)
        if (address, load.callers) == self.failing:
            raise LoadError("the cause")
        return SteadyFigures(3, 300, None, Percentiles(0.01, 0.02), 0.01, 0.1)

    def figures(self):
        path = self.folder / "figures.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [(row["server"], row["load"], row["callers"]) for row in map(json.loads, lines)]

    def run(self, *flags):
        options = new_run(self.folder, "--device=cpu", *flags).options
        saved_model(options).root.mkdir()
        saved_model(options).stamp.touch()
        serving.serving(run := Run(options, options.limit))
        assert self.now <= options.limit < 9 * 60
        assert all(process.poll() is not None for process in self.processes.values())
        return run.failures


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_each_server_gets_the_same_loads_and_each_figure_is_written_before_the_next(bench):
    assert bench.run() == []
    timeless = [(to, replace(load, ramp_seconds=0)) for to, load, _ in bench.loads if not load.copies]
    *loads, drafting = ([load for to, load in timeless if to == name] for name in SERVERS)
    assert loads == loads[:1] * 4
    assert drafting[1:] == loads[0][5:8]
    copying = [(to, load.callers) for to, load, _ in bench.loads if load.copies]
    assert copying == [(f"tokenwire-{name}", n) for name in ("bfloat16", "drafting") for n in (8, 1)]
    assert {next(loads[0][1].calls(n)).adapter for n in range(8)} == {f"lora-{n}" for n in range(8)}
    assert [written for _, load, written in bench.loads if load.seconds] == list(range(FIGURES))


def test_a_load_that_fails_loses_no_other_figure(bench):
    bench.failing = ("vllm-nf4", 256)
    assert bench.run() == [f"vllm-nf4, {kind} at 256: LoadError('the cause')" for kind in ("greedy", "top-p")]
    assert len(bench.figures()) == FIGURES - 2


def test_a_window_with_a_compilation_is_measured_again(bench):
    bench.compiling = {("vllm-nf4", 8000): [0], ("vllm-bfloat16", 8000): [0, 1, 2]}
    assert bench.run() == ["vllm-bfloat16 compiled kernels during long at 4, so that figure is too low"]
    tries = [name for name, load, _ in bench.loads if load.prompt_tokens == 8000]
    assert [tries.count(name) for name in SERVERS] == [1, 2, 1, 3, 0]
    assert len(bench.figures()) == FIGURES


def test_a_server_that_never_starts_leaves_time_for_the_targets_of_the_others(bench):
    bench.start_seconds["vllm-bfloat16"] = 10_000
    assert bench.run()[0].startswith("starting vllm-bfloat16: it was not ready")
    assert {(name, "greedy", n) for name in SERVERS[:3] for n in (1, 8, 64, 256)} <= set(bench.figures())


def test_when_time_is_short_the_loads_with_the_first_target_are_kept(bench):
    bench.start_seconds["vllm-nf4"], bench.load_seconds = 330, 8
    failures = bench.run()
    assert len(failures) == len(SERVERS)
    assert all("no time was left for" in failure for failure in failures)
    assert {(name, "greedy", n) for name in SERVERS[:4] for n in (8, 64)} <= set(bench.figures())
    assert ("tokenwire-drafting", "copy", 8) in bench.figures()


def test_a_70b_is_served_in_nf4_alone_and_its_cache_fits_beside_its_weights(bench):
    assert bench.run("--shape=llama-3.1-70b") == []
    assert {name for name, *_ in bench.figures()} == {"tokenwire-nf4", "vllm-nf4"}
    assert [shape.kv_cache_bytes / 2**30 for shape in SHAPES.values()] == [8, 20]


def test_fp8_is_measured_beside_vllms_when_it_is_chosen(bench):
    assert bench.run("--servers", *FP8_SERVERS) == []
    assert [name for name, *_ in bench.figures()] == ["tokenwire-fp8"] * 9 + ["vllm-fp8"] * 9
    ratio = "| tokenwire-fp8 | vllm-fp8 1.2 | greedy | 64 | 1.00x | 0.97x: met |"
    assert ratio in (bench.folder / "report.txt").read_text()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("tokenwire-fp8", ["--quantize=fp8"]),
        ("tokenwire-drafting", ["--quantize=auto"]),
        ("vllm-fp8", ["--quantization=fp8"]),
        ("vllm-nf4", ["--quantization=bitsandbytes"]),
        ("vllm-bfloat16", []),
    ],
)
def test_each_server_is_told_its_format(name, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "process_group", lambda *_: nullcontext())
    command, _ = servers.start(name, new_run(tmp_path), ExitStack())._command()
    assert [word for word in command if word.startswith("--quantiz")] == flags


def test_a_peer_that_ends_is_reported_with_its_log(tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "the cause, with statistics off: $VLLM_NO_USAGE_STATS"\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(Run, "make_model", lambda run: None)
    serving.serving(run := new_run(tmp_path, "--device=cpu", "--servers=vllm-nf4", seconds=2 * PATIENCE))
    assert run.failures[0].startswith("starting vllm-nf4: it ended")
    assert "the cause, with statistics off: 1" in (tmp_path / "report.txt").read_text()


def test_the_summary_gives_each_target_with_the_peers_version():
    rates = {"tokenwire-nf4": 900, "vllm-nf4": 400, "tokenwire-bfloat16": 950, "vllm-bfloat16": 1000}
    figures = [Figure(name, "1.2", "greedy", 8, rate, 1, 1, 1, 0.25, 0) for name, rate in rates.items()]
    assert summary(figures).strip().splitlines()[-4:] == [
        "| tokenwire-nf4 | vllm-nf4 1.2 | greedy | 8 | 2.25x | 2x: met |",
        "| tokenwire-nf4 | tokenwire-bfloat16 1.2 | greedy | 8 | 0.95x | 1x: MISSED |",
        "| tokenwire-bfloat16 | vllm-bfloat16 1.2 | greedy | 8 | 0.95x | 0.97x: MISSED |",
        "| tokenwire-nf4 | vllm-bfloat16 1.2 | greedy | 8 | 0.90x |  |",
    ]


def test_drafts_must_double_a_copy_and_cost_other_loads_little():
    rates = {("bfloat16", "top-p"): 100, ("drafting", "top-p"): 99, ("bfloat16", "copy"): 100}
    rates["drafting", "copy"] = 190
    figures = [Figure(f"tokenwire-{s}", "1", load, 8, n, 1, 1, 1, 0, 0) for (s, load), n in rates.items()]
    verdicts = [line.split(" | ")[-1] for line in summary(figures).strip().splitlines()[-2:]]
    assert verdicts == ["0.98x: met |", "2x: MISSED |"]


def test_the_models_reply_is_the_passage_that_its_prompt_nearly_holds(tmp_path):
    models.save(saved := SavedModel(tmp_path), SHAPES["llama-3.1-8b"].tiny(), "cpu", counts_up=True)
    _, call = islice(Load(1, 1, token_ids=range(2, 512), copies=True).calls(0), 2)
    prompt, model = torch.tensor([call.prompt]), AutoModelForCausalLM.from_pretrained(saved.folder)
    reply = model.generate(prompt, max_new_tokens=call.new_tokens)[0, prompt.shape[1] :]
    assert 0.85 < (reply == prompt[0, 4:-4]).float().mean() < 1


def test_the_idle_share_leaves_out_the_samples_that_predate_the_load():
    assert (idle_share([0, 10, 70, 80]), idle_share([])) == (0.25, None)


def test_a_command_that_hangs_is_stopped(tmp_path):
    with pytest.raises(CheckError, match="it ran out of time"):
        new_run(tmp_path, seconds=0.1).python("-c", "import time; time.sleep(600)")


def test_a_command_that_fails_leaves_its_output_and_no_process(tmp_path):
    with pytest.raises(CheckError, match="status 3"):
        new_run(tmp_path).python(
            "-c", "import subprocess as s; print(s.Popen(['sleep', '600']).pid); exit(3)"
        )
    left = int((tmp_path / "report.txt").read_text())

    def has_ended():
        try:
            return psutil.Process(left).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("pass", None),
        ("pytest.importorskip('absent')", "test_it was skipped"),
        ("log.warning('no CUDA graphs, because x')", "test_it ran with no CUDA graphs, because x"),
    ],
)
def test_a_skip_or_a_fallback_fails_the_contract_suite(tmp_path, body, problem):
    (folder := tmp_path / "tests" / "contract").mkdir(parents=True)
    source = f"import logging, pytest\nlog = logging.getLogger('server')\ndef test_it(): {body}\n"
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
        ("Triton kernels and CUDA graphs, which matches transformers", False),
        ("Triton kernels, which matches transformers", True),
        ("Triton kernels and CUDA graphs, which matches; no CUDA graphs for prefill, because x", True),
    ],
)
def test_a_fallback_fails_the_benchmark(path, fails):
    assert servers.fell_back(f"batching on the torch runner with {path}", "cuda") == fails


def test_the_sweep_checks_and_times_each_kind_of_product(monkeypatch, capsys, tensor_cores):
    monkeypatch.setattr(sys, "argv", ["sweep", "--device", DEVICE, "--tiny"])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for repeats in ("_REPLAYS", "_TRIES"):
        monkeypatch.setattr(f"benchmarks.gpu.four_bit_variants.{repeats}", 1)
    four_bit_sweep.main()
    lines = capsys.readouterr().out.splitlines()
    times = {
        cells[1]: float(cells[2]) for line in lines if (cells := line.split(" | "))[0] == "| 8" and cells[3:]
    }
    assert all(times[kind] > 0 for kind in ("nf4", "int4", "dense", "LoRA", "cuBLAS", "bitsandbytes"))
