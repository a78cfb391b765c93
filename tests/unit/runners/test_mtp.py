"""A multi-token head on both runners, against a plain reference and against transformers' own."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import modeling_layers

from tests.support.fake_model import add, next_step
from tests.support.models.families import load_as_saved, random_family_model
from tests.support.models.heads import Head
from tests.support.runners import native_runner, random_sequences, torch_runner
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.draft_model import DraftModel
from tokenwire_server.engine.speculation.drafter import Drafter
from tokenwire_server.runners.cpu.mtp import NativeHead
from tokenwire_server.runners.torch.mtp import TorchHead

RUNNERS = {"native": (native_runner, NativeHead), "torch": (torch_runner, TorchHead)}
TOKENS, OTHER = random_sequences([48, 20])
BLOCKS = 64


def runners(name, model, head, folder):
    head.save(folder)
    new_runner, new_head = RUNNERS[name]
    drafting = new_head(served := new_runner(model), *head.plain_data(folder))
    drafting.allocate(BLOCKS)
    return served, drafting


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe"])
@torch.no_grad()
def test_its_logits_are_the_references(family, runner, tmp_path):
    head = Head(model := random_family_model(family))
    served, drafting = runners(runner, model, head, tmp_path)
    blocks, other = [5, 2, 7, 1], Span(OTHER[:-1], 0, [3, 4], 1, state_slots=(2, 3))
    served.run(Batch.of([Span(TOKENS[:20], 0, blocks, 0)]))
    served.run(Batch.of([other, Span(TOKENS[20:-1], 20, blocks, 1, state_slots=(1, 0))]))
    drafting.run(Batch.of([Span(TOKENS[1:31], 0, blocks, 0)]))
    spans = [Span(TOKENS[31:], 30, blocks, 1), Span(OTHER[1:], 0, other.blocks, 1)]
    found = [*drafting.run(Batch.of(spans)).fetch().copy()]
    expected = [head.logits(TOKENS)[-1], head.logits(OTHER)[-1], *head.logits(TOKENS, [9, 200])[-2:]]
    for position, token_id in enumerate([9, 200], len(TOKENS) - 1):  # across a block's edge
        found += [*drafting.run(Batch.of([Span([token_id], position, blocks, 1)])).fetch().copy()]
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpModel"), reason="this transformers cannot run a head")
@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe"])
@torch.no_grad()
def test_the_reference_is_transformers_own_head_on_the_same_file(family, tmp_path):
    head = Head(model := random_family_model(family))
    model.save_pretrained(tmp_path)
    loaded, file = load_as_saved(tmp_path), tmp_path / "model.safetensors"
    save_file(load_file(file) | head.tensors(), file, {"format": "pt"})
    if family == "glm4_moe":  # its class knows only the layer numbers of the released sizes
        loaded._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    else:
        loaded.config.num_mtp_layers, loaded.config.mtp_layer_types = 1, ["full_attention"]
    theirs = modeling_layers.MtpModel.from_pretrained(loaded)
    tokens = torch.tensor([TOKENS])
    hidden = loaded(tokens[:, :-1], output_hidden_states=True).hidden_states[-1]
    positions = torch.arange(1, len(TOKENS))[None]
    if family != "glm4_moe":
        positions = positions.expand(4, 1, -1)
    _, logits, _ = theirs(tokens[:, 1:], hidden, None, positions, None)
    np.testing.assert_allclose(head.logits(TOKENS)[-1], logits[0, 0], atol=2e-4)


class Recorded:
    """Keeps the rows of each of a head's steps, and the logits of each engine step's first draft token."""

    def __init__(self, runner):
        self._runner, self.rows, self.logits = runner, [], []

    def run(self, batch):
        logits = self._runner.run(batch)
        self.rows.append(len(batch.token_ids))
        self.logits += [*logits.fetch().copy()]
        return logits


@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe"])
def test_the_engine_feeds_it_rightly_and_shares_its_cache_only_within_a_scope(family, tmp_path):
    head = Head(model := random_family_model(family))
    served, drafting = runners("native", model, head, tmp_path)
    recorded, cache = Recorded(drafting), KVCache(BLOCKS, state_count=16 * (family != "glm4_moe"))
    engine = Engine(
        served,
        Scheduler(cache, 2, 256, Drafter(step_cost.CPU, DraftModel(recorded, 0, 260, 1024, is_head=True))),
    )

    def rows_read_first(prompt, **options):
        add(engine, prompt, 12, ignore_eos=True, **options)
        recorded.rows.clear()
        while step := next_step(engine):
            if recorded.logits:
                known = step[0].start + step[0].length - len(step[0].draft)
                with torch.no_grad():
                    expected = head.logits(step[0].sequence.tokens[:known])[-1]
                np.testing.assert_allclose(recorded.logits[0], expected, atol=2e-4)
                recorded.logits.clear()
        return recorded.rows[0]

    assert rows_read_first(TOKENS) == len(TOKENS)
    assert rows_read_first([*TOKENS[:32], *OTHER]) == len(OTHER) + 1
    assert rows_read_first(TOKENS, cache_salt="another tenant's") == len(TOKENS)
    assert rows_read_first([7]) == 1
