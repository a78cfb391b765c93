"""Every batched family runs on the kernels and in graphs, and gives transformers' logits."""

from collections import Counter
from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version

from tests.gpu.support import launches_of
from tests.support.devices import DEVICE
from tests.support.models.families import random_family_model
from tests.support.models.family_configs import SHORT_CONTEXT
from tests.support.models.family_table import NATIVE, ROW_OF
from tests.support.runners import plain_data, random_sequences, random_updates
from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.hf.backends.batched import BatchedModel
from tokenwire_server.hf.reference import reference_rows
from tokenwire_server.models import rope
from tokenwire_server.models import spec as parts
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.graph_inputs import Bucket
from tokenwire_server.runners.torch.runner import TorchRunner

pytestmark = pytest.mark.usefixtures("quick_starts")

# transformers 5.17 has no LFM3, limits Nemotron-H's time steps, and uploads a constant in each of Gemma 3n's
# passes.
TOO_NEW = (
    {"lfm3", "nemotron_h", "nemotron_h_dense", "gemma3n_text"}
    if Version(transformers.__version__) < Version("5.27")
    else set()
)
# Plain torch stores this many tokens first, so that the kernels work past the windows and rope's switch.
KNOWN = SHORT_CONTEXT + 1
TEXTS = [[20 + token for token in text] for text in random_sequences([KNOWN + 4, KNOWN + 2], 200)]
BLOCKS = blocks_for(KNOWN + 4)
BUCKETS = [Bucket(3, 3), Bucket(4, 3, mixed=True)]
# What the decoder leaves to torch. In any model: the embedding, rope's angles, and cuBLAS.
ANYWHERE = {"index_select", "to", "mul", "cos", "sin", "linear"}
ROUTING = {"softmax", "sigmoid", "add", "add_", "topk", "gather", "sum", "div", "index", "contiguous"}
ROUTING |= {"sort", "arange", "searchsorted", "repeat", "flatten"}
GATES = {"silu", "softplus", "sigmoid", "square", "sum", "rsqrt", "add", "rms_norm", "repeat_interleave"}
GATES |= {"contiguous", "flatten", "reshape", "cat"}


def left_to_torch(spec):
    attention = spec.all(parts.Attention)
    features = [
        (spec.logit_softcap, {"div", "tanh_", "mul_"}),
        (spec.token_aliases, {"eq", "masked_fill"}),
        (spec.layer_inputs, {"add"}),
        (any(each.rope and each.rope.switch for each in attention), {"ge", "sub", "where"}),
        (any(each.query_growth for each in attention), {"floor_divide", "log1p", "add"}),
        (spec.all(parts.Router), ROUTING),
        (spec.all(parts.Recurrence), GATES),
    ]
    return ANYWHERE.union(*(names for is_there, names in features if is_there))


def kernels_of(spec):
    """The launches of a decode step without adapters."""
    sublayers = [sublayer for layer in spec.layers for sublayer in layer.sublayers]
    counts = Counter(_add_and_norm=len(sublayers) + bool(sublayers[0].input_norm))
    counts["_add_and_norm"] += bool(spec.embedding.norm) + bool(spec.layer_inputs)
    for part in (sublayer.operation for sublayer in sublayers):
        match part:
            case parts.Attention():
                whole = [n for n in (part.query_norm, part.kv.key_norm) if n and n.size != part.head_size]
                counts.update(_rotate_and_write=1, _decode=1, _merge=1)
                counts.update(_gated=bool(part.gate), _add_and_norm=len(whole))
            case parts.Mlp():
                counts.update(_gated=1)
            case parts.Experts():
                norms = [
                    *filter(None, (part.router.norm, part.input_norm, part.routed_norm, part.shared_norm))
                ]
                gated = 1 + bool(part.shared) + bool(part.shared_gate)
                counts.update(_grouped_linear=2, _gated=gated, _add_and_norm=len(norms))
            case _:
                counts.update(_convolve=1, _scan=isinstance(part, parts.Recurrence))
    return +counts


def check_graphs(runner, model, adapted):
    """A mixed graph, and a decode graph with a draft. The first text has a LoRA on the `adapted` layers."""
    switch = rope.recompute_after(model.config) or 0
    updates = [
        random_updates({p: layer for p, layer in runner.layers().items() if adapted(p, layer)}, 3),
        None,
    ]
    first, second = (
        reference_rows(model, True, text, [*range(KNOWN, len(text))], own)
        for text, own in zip(TEXTS, updates, strict=True)
    )
    adapters = [runner.prepare(updates[0]), None]

    def batch(turn, *ranges):
        spans = []
        for n, (start, end) in enumerate(ranges):
            blocks = range(n * BLOCKS, (n + 1) * BLOCKS)
            slots = [2 * n + (turn + side) % 2 for side in (0, 1)]
            logits = end - start if turn else 0
            spans.append(Span(TEXTS[n][start:end], start, blocks, logits, adapters[n], switch, slots))
        return Batch.of(spans)

    runner.allocate(2 * BLOCKS, 4)
    runner.use_kernels(4, None)
    graphs = runner.new_graphs(BUCKETS[-1], KNOWN + 4, adapters[:1])
    graphs.add(BUCKETS, lambda: None)
    with mock.patch.object(runner, "_new_context", ForwardContext):
        runner.run(batch(0, (0, KNOWN), (0, KNOWN)))
    steps = [
        (BUCKETS[1], batch(1, (KNOWN, KNOWN + 2), (KNOWN, KNOWN + 1)), [first[0], first[1], second[0]]),
        (BUCKETS[0], batch(2, (KNOWN + 2, KNOWN + 4), (KNOWN + 1, KNOWN + 2)), [*first[2:], second[1]]),
    ]
    for bucket, step, rows in steps:
        expected = torch.stack(rows)
        np.testing.assert_allclose(graphs.replay(bucket, step).cpu(), expected, atol=2e-4 * expected.std())


@pytest.mark.parametrize("name", [name for name in NATIVE if name not in TOO_NEW])
def test_a_native_family_replays_fused_graphs_that_equal_transformers(name):
    """The interpreter is slow over LoRA on experts, so one family stands for all."""
    model = random_family_model(name)
    spec, weights = plain_data(deepcopy(model).to(DEVICE))
    runner = TorchRunner(Decoder(spec, weights, use_kernels=True))
    check_graphs(runner, model, lambda _, layer: name == "gpt_oss" or not layer.experts)
    launches = launches_of(runner, Batch.of([Span([30], 0, [block], 1) for block in range(2)]))
    kernels = kernels_of(spec)
    assert {kernel: launches.pop(kernel, 0) for kernel in kernels} == kernels
    assert launches.keys() <= left_to_torch(spec)
    assert launches["rms_norm"] == len(spec.all(parts.Recurrence))


@pytest.mark.parametrize(
    "name", [name for name, row in ROW_OF.items() if row.path == "torch" and name not in TOO_NEW]
)
def test_a_family_without_a_spec_replays_graphs_that_equal_transformers(name):
    """transformers' experts wait for the device, except in bfloat16 on Hopper, so these layers are dense."""
    dense = {"deepseek_v3": {"first_k_dense_replace": 2}, "glm4_moe_lite": {"mlp_layer_types": ["dense"] * 2}}
    model = random_family_model(name, **dense.get(name, {}))
    runner = TorchRunner(BatchedModel(deepcopy(model).to(DEVICE)))
    check_graphs(runner, model, lambda path, _: "self_attn" in path or path == "lm_head")
