"""A large model is compared on a sample of its layers, and the device never holds its weights twice."""

import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.gpu.support import GRAPHS, KERNELS, PLAIN, count_replays, flags_for, raising
from tests.support.engines import backend_for
from tests.support.models.checkpoints import save_random
from tests.support.models.reference import Reference
from tokenwire_server.hf import checkpoint
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.decoder.loader import Loader
from tokenwire_server.runners.torch.kernels import attention
from tokenwire_server.runners.torch.kernels.linear import tested
from tokenwire_server.runners.torch.kernels.self_test import SelfTest
from tokenwire_server.startup import candidates
from tokenwire_server.startup.comparison import Comparison

pytestmark = pytest.mark.usefixtures("quick_starts")

LAYERS = 3


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("large"), "llama", num_hidden_layers=LAYERS)
    return folder, Reference(folder).answer({"prompt": "Hi"})


@pytest.fixture(params=["reader", "bridge"])
def source(request, monkeypatch):
    monkeypatch.setattr(candidates, "MOST_COMPARED_WEIGHTS", 0)
    if request.param == "bridge":
        monkeypatch.setattr(checkpoint, "open_directly", raising("an unknown layout"))
    gc.disable()  # a card cannot wait for a collection that may never come
    yield request.param
    gc.enable()


@pytest.fixture
def decoders(monkeypatch):
    """For each that is built, how many layers it has, and how many earlier ones were still alive."""
    built, alive, build = [], weakref.WeakSet(), Decoder.__init__

    def noted(decoder, spec, *rest):
        built.append((len(spec.layers), len(alive)))
        build(decoder, spec, *rest)
        alive.add(decoder._loader)  # it holds every product

    monkeypatch.setattr(Decoder, "__init__", noted)
    return built


def test_the_sample_is_compared_and_then_the_whole_model_replays_graphs(large, source, decoders):
    with backend_for(large[0], *flags_for(2, 6)) as backend:
        assert backend.reason == GRAPHS
        replays = count_replays(backend.backend.runner)
        backend.check((large[1], None), new_tokens=3)
    assert replays == [(1, False)] * 2
    assert decoders[0][0] < LAYERS
    assert decoders[1:] == [(LAYERS, 0)]


def test_a_kernel_that_the_sample_shows_wrong_leaves_the_weights_to_plain_torch(
    large, source, decoders, monkeypatch
):
    decode = attention.decode
    monkeypatch.setattr(attention, "decode", lambda query, *rest: decode(-query, *rest))
    monkeypatch.setattr(SelfTest, "_once", lambda *_: None)
    with backend_for(large[0], *flags_for(2, 6)) as backend:
        assert backend.reason.startswith(f"{PLAIN}; no Triton kernels, because its logits differ")
        backend.check((large[1], None), new_tokens=3)
    assert [(layers == LAYERS, alive) for layers, alive in decoders] == [(False, 0), (False, 0), (True, 0)]


@pytest.mark.parametrize("source", ["reader"], indirect=True)
def test_a_whole_model_that_fails_on_the_kernels_is_gone_before_plain_torch_reads_it(
    large, source, decoders, monkeypatch
):
    def fail(comparison, runner):
        error = torch.OutOfMemoryError()  # this makes a cycle, as contextlib does from Python 3.12 on
        raise error

    monkeypatch.setattr(Comparison, "on_own_logits", fail)
    with backend_for(large[0], *flags_for(2, 6)) as backend:
        assert backend.reason.startswith(PLAIN)
    assert decoders[1::2] == [(LAYERS, 0)] * 2


@pytest.mark.parametrize(
    ("source", "quantize"),
    [("reader", "auto"), ("reader", "nf4"), ("bridge", "auto"), ("bridge", "nf4")],
    indirect=["source"],
)
def test_weights_that_were_joined_or_repacked_are_freed_at_once(large, source, monkeypatch, quantize):
    """Before each projection of the whole model, it counts the matrices that were copied and still live."""
    copied, alive, project = [], [], Loader.projection

    def note(weight):
        copied.append(StorageWeakRef(getattr(weight, "codes", weight).untyped_storage()))
        return weight

    def noted(load, *parts, **options):
        if len(load._widths) == 7 * LAYERS + 1:
            alive.append(sum(not storage.expired() for storage in copied))
            entries = [load.weights.entry(part.path) for part in parts]
            load.weights = load.weights.converted(note, [e for e in entries if e.format or len(parts) > 1])
        return project(load, *parts, **options)

    monkeypatch.setattr(Loader, "projection", noted)
    monkeypatch.setattr(tested, "_check", lambda *_: None)
    flags = ("--quantize", quantize, "--dtype", "float16", "--cuda-graphs", "off", *flags_for(1, 4))
    with backend_for(large[0], *flags) as backend:
        assert backend.reason == KERNELS
    assert len(copied) == LAYERS * (7 if quantize == "nf4" else 5)
    assert alive == [0] * (4 * LAYERS + 1)
