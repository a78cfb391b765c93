"""What the GPU tests share."""

from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.devices import REAL_GPU
from tests.support.models.tokenizers import byte_level
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.kernels import launching, sampling
from tokenwire_server.runners.torch.kernels.self_test import SelfTest

GRAPHS = "batching on the torch runner with Triton kernels and CUDA graphs, which matches transformers"
KERNELS = "batching on the torch runner with Triton kernels, which matches transformers"
PLAIN = "batching on the torch runner with plain attention, which matches transformers"
# The interpreter's tl.dot is wrong in bfloat16.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, **({torch.bfloat16: 3e-2} if REAL_GPU else {})}
HALF = "bfloat16" if REAL_GPU else "float16"

_passed_forms, _passed_sampling, _test_once = set(), cache(sampling.self_test), SelfTest._once


def remember_self_tests(patch):
    """Run each form of a kernel's self-test once in a process. Only for tests that spoil no kernel."""

    def once(self_test, *given):
        self_test._tested = _passed_forms.copy()
        _test_once(self_test, *given)
        _passed_forms.update(self_test._tested)

    patch.setattr(SelfTest, "_once", once)
    patch.setattr(sampling, "self_test", _passed_sampling)


def flags_for(running, context):
    return "--runner", "torch", "--max-running", running, "--max-context", context


def saved(model, folder):
    model.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return folder


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


def count_replays(runner, mixed=False):
    """A list that gets the padded size of each decode or mixed replay, and whether it had adapters."""
    seen, replays = [], runner.graphs._replays
    for (bucket, adapted), replay in [*replays.items()]:
        if bucket.mixed == mixed:
            replays[bucket, adapted] = lambda k=(bucket.tokens, adapted), r=replay: seen.append(k) or r()
    return seen


def note_steps(runner):
    """A list that gets each step's bucket, or None if it ran without a graph."""
    seen, replay, forward = [], runner.graphs.replay, runner._forward
    runner.graphs.replay = lambda bucket, batch: seen.append(bucket) or replay(bucket, batch)
    runner._forward = lambda *given: seen.append(None) or forward(*given)
    return seen


@contextmanager
def no_kernel_runs():
    """For a forward pass whose values nothing reads. A card runs them all the same, to compile them."""
    with pytest.MonkeyPatch.context() as patch:
        if not REAL_GPU:
            patch.setattr(launching, "launch", lambda *_, **__: None)
        yield


def _memory_of(values):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}


class _Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, result = operator.overloadpacket.__name__, operator(*args, **(kwargs or {}))
        if "empty" not in name and (operator._schema.is_mutable or _memory_of(result) - _memory_of(args)):
            self.counts[name] += 1
        return result


def launches_of(runner, batch):
    """Counts each Triton kernel of an eager step, and each operator of torch that writes memory.

    Views, `empty` and the copies of its tables to the device do not count. No Triton kernel runs.
    """
    launches, upload = _Launches(), gpu.upload

    def uncounted_upload(*given):
        before = launches.counts.copy()
        tensor, launches.counts = upload(*given), before
        return tensor

    with pytest.MonkeyPatch.context() as patch, torch.inference_mode(), launches:
        patch.setattr(launching, "launch", lambda kernel, *_, **__: launches.counts.update([kernel.__name__]))
        patch.setattr(gpu, "upload", uncounted_upload)
        runner.forward(batch)
    return launches.counts
