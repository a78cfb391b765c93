"""A fault costs the graphs, or else all kernels, or else batching. test_self_test.py spoils each kernel."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.gpu.support import GRAPHS, KERNELS, PLAIN, raising
from tests.support.engines import backend_for
from tests.support.models.checkpoints import save_random
from tests.support.models.reference import Reference
from tokenwire_server.api.errors import StartupError
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch import attention as plain
from tokenwire_server.runners.torch.graph_inputs import GraphInputs
from tokenwire_server.runners.torch.kernels import attention, context, launching, rope
from tokenwire_server.runners.torch.kernels.self_test import SelfTest
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.runners.torch.sampling import DeviceSampler
from tokenwire_server.startup.gpu import graphs

pytestmark = pytest.mark.usefixtures("quick_starts")

SMALL = ("--max-running", 2, "--max-context", 10)
GENERATE = "transformers' generate;"
DIFFERS = "because its logits differ"


def failing_capture(patch):
    patch.setattr(gpu.GraphRecorder, "record", raising("operation not permitted when stream is capturing"))


def graph_that_does_nothing(patch):
    patch.setattr(gpu.GraphRecorder, "record", lambda self, work: lambda: None)


def graph_that_draws_nothing(patch):
    patch.setattr(DeviceSampler, "draw", lambda *_: None)
    patch.setattr(DeviceSampler, "logits_of", without_the_kernel(DeviceSampler.logits_of))


def without_the_kernel(logits_of):
    return lambda *given, **named: replace(logits_of(*given, **named), draw=None)


def graph_that_carries_no_token(patch):
    patch.setattr(DeviceSampler, "fill_placeholders", lambda self, token_ids: token_ids.clamp(min=0))


def graph_that_stores_no_keys(patch):
    record, write = gpu.GraphRecorder.record, rope.rotate_and_store

    def into_another_cache(query, new, cache, *rest):
        return write(query, new, [part.clone() for part in cache], *rest)

    def without_write(self, work):
        with patch.context() as inner:
            inner.setattr(rope, "rotate_and_store", into_another_cache)
            return record(self, work)

    def with_the_last_contents(runner, *counts):
        """torch's allocator may hand out the memory in which the comparison stored the same text."""
        allocate(runner, *counts)
        runner._cache.layers = kept.setdefault(len(runner._cache.layers[0][0]), runner._cache.layers)

    allocate, kept = TorchRunner.allocate, {}
    patch.setattr(TorchRunner, "allocate", with_the_last_contents)
    patch.setattr(gpu.GraphRecorder, "record", without_write)


def failing_mixed_capture(patch):
    record = gpu.GraphRecorder.record

    def out_of_memory(self, work):
        if any(getattr(given, "mixed", False) for given in work.args):
            raise torch.OutOfMemoryError("for a large bucket")
        return record(self, work)

    patch.setattr(gpu.GraphRecorder, "record", out_of_memory)


def mixed_graphs_that_leave_no_memory(patch):
    patch.setattr(graphs, "run_largest_steps", raising("out of memory"))


def one_wrong_mixed_graph(patch):
    fill = GraphInputs.fill
    patch.setattr(
        GraphInputs, "fill", lambda self, b, step: (b.mixed and b.tokens == 20) or fill(self, b, step)
    )


def model_that_waits_for_the_device(patch):
    forward = TorchRunner._forward
    patch.setattr(TorchRunner, "_forward", lambda *a: (logits := forward(*a), logits[0, 0].item())[0])


def failing_compiler(patch):
    patch.setattr(launching, "launch", raising("Failed to find C compiler"))


def no_triton(patch):
    patch.setitem(sys.modules, context.__name__, None)


def kernel_that_only_the_model_shows_wrong(patch):
    decode = attention.decode
    patch.setattr(attention, "decode", lambda query, *rest: decode(-query, *rest))
    patch.setattr(SelfTest, "_once", lambda *_: None)


def old_card(patch):
    patch.setattr(gpu, "is_ampere_or_newer", lambda device: False)


def nothing_attends(patch):
    failing_compiler(patch)
    patch.setattr(plain, "_attend", lambda query, *_: query)


@pytest.mark.parametrize(
    ("inject", "path", "cause"),
    [
        (failing_capture, KERNELS, "no CUDA graphs, because it raised RuntimeError('operation not permitted"),
        (graph_that_does_nothing, KERNELS, f"no CUDA graphs, {DIFFERS} from those without a graph"),
        (graph_that_draws_nothing, KERNELS, "no CUDA graphs, because the graph of 1 tokens does not draw"),
        (graph_that_carries_no_token, KERNELS, f"no CUDA graphs, {DIFFERS}"),
        (graph_that_stores_no_keys, KERNELS, f"no CUDA graphs, {DIFFERS}"),
        (model_that_waits_for_the_device, KERNELS, "no CUDA graphs, because it raised RuntimeError"),
        (failing_mixed_capture, GRAPHS, "no CUDA graphs for mixed steps, because it raised OutOfMemoryError"),
        (
            mixed_graphs_that_leave_no_memory,
            GRAPHS,
            "for mixed steps, because it raised RuntimeError('out of",
        ),
        (one_wrong_mixed_graph, GRAPHS, f"no CUDA graphs for mixed steps, {DIFFERS}"),
        (failing_compiler, PLAIN, "no Triton kernels, because it raised RuntimeError('Failed to find C"),
        (no_triton, PLAIN, "no Triton kernels, because it raised ModuleNotFoundError"),
        (kernel_that_only_the_model_shows_wrong, PLAIN, f"no Triton kernels, {DIFFERS}"),
        (old_card, PLAIN, "no Triton kernels, because the card is older than Ampere"),
        (nothing_attends, GENERATE, f"not the torch runner, {DIFFERS}"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_reported_and_the_answer_is_right(one_layer, monkeypatch, caplog, inject, path, cause):
    inject(monkeypatch)
    with backend_for(one_layer[0], *SMALL) as backend:
        assert backend.reason.startswith(path), backend.reason
        assert cause in backend.reason
        assert cause in caplog.text
        assert getattr(backend.backend, "overlap", False) == (path == GRAPHS)
        backend.check((one_layer[1], None), new_tokens=2)


def test_a_model_that_the_kernels_do_not_cover_gets_plain_attention(tmp_path):
    save_random(tmp_path, "llama", num_hidden_layers=1, head_dim=520)
    with backend_for(tmp_path, *SMALL) as backend:
        assert backend.reason.startswith(PLAIN), backend.reason
        assert "no Triton kernels, because the model's heads are wider than 512" in backend.reason
        backend.check((Reference(tmp_path).answer({"prompt": "Hi"}), None))


@pytest.mark.parametrize(("flag", "path"), [("--cuda-graphs", KERNELS), ("--gpu-kernels", PLAIN)])
def test_the_operator_can_step_down(one_layer, flag, path):
    with backend_for(one_layer[0], *SMALL, flag, "off") as backend:
        assert backend.reason.startswith(path), backend.reason


@pytest.mark.parametrize(
    ("inject", "flags", "remedy"),
    [
        (failing_capture, (), "--cuda-graphs off"),
        (failing_compiler, (), "--gpu-kernels off"),
        (nothing_attends, ("--gpu-kernels", "off"), "--backend generate"),
    ],
)
def test_a_trial_that_loses_the_device_ends_the_start_with_a_remedy(
    one_layer, monkeypatch, inject, flags, remedy
):
    inject(monkeypatch)
    monkeypatch.setattr(torch.cuda, "synchronize", raising("CUDA error: an illegal memory access\nadvice"))
    with pytest.raises(StartupError, match=f"failed for good: .* illegal memory access; try {remedy}$"):
        backend_for(one_layer[0], *SMALL, *flags).__enter__()
