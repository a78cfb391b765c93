"""The benchmark of real work: its inputs, its training loss and its arithmetic."""

import json
from dataclasses import replace
from itertools import islice

import jsonschema
import pytest
import torch

from benchmarks.real_work.callers import Reply, Turn
from benchmarks.real_work.cell import OURS, PLAIN, Cell, lead
from benchmarks.real_work.random_prompts import mean_and_interval
from benchmarks.real_work.tasks import TASKS
from benchmarks.real_work.tasks.task import Example
from benchmarks.real_work.training import packed_loss
from tests.support.models.checkpoints import random_model

REPLY = Reply("a", prompt_tokens=5, output_tokens=10, token_ids=(1,))
EXAMPLES = [Example("question", "a")]


@pytest.mark.parametrize("name", TASKS)
def test_a_task_draws_the_same_inputs_each_time_and_none_twice(name):
    task = TASKS[name]
    unseen = list(islice(task.unseen_examples(), 100))
    assert unseen[:3] == list(islice(task.unseen_examples(), 3))
    texts = {example.text for example in unseen}
    assert len(texts) == 100
    assert texts.isdisjoint(example.text for example in task.training_examples())
    assert not any(mark in text for text in texts for mark in "[]{}|")


def test_the_answers_follow_the_constraints_that_are_sent():
    extraction, tool_calls = TASKS["extraction"], TASKS["tool-calls"]
    for example in extraction.training_examples()[:20]:
        jsonschema.validate(json.loads(example.answer), extraction.schema)
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tool_calls.tools}
    for example in tool_calls.training_examples()[:20]:
        call = json.loads(example.answer.splitlines()[1])
        jsonschema.validate(call["arguments"], parameters[call["name"]])


@torch.no_grad()
def test_packed_examples_have_the_loss_of_separate_ones():
    model, prefix = random_model("llama"), [5, 6, 7]
    batch = [([*prefix, 10, 11], [12, 13, 14]), ([*prefix, 20, 21, 22, 23], [24, 25, 26])]
    separate = [
        model(
            input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])
        ).loss
        for prompt, reply in batch
    ]
    cache = model(input_ids=torch.tensor([prefix])).past_key_values
    torch.testing.assert_close(packed_loss(model, cache, batch), torch.stack(separate).mean())
    assert cache.get_seq_length() == len(prefix)


@pytest.mark.parametrize(("their_tokens", "expected"), [(10, 3), (12, 2.5), (8, 3)])
def test_a_difference_in_reply_lengths_never_adds_to_the_lead(their_tokens, expected):
    theirs = Turn([replace(REPLY, output_tokens=their_tokens)], seconds=3)
    assert lead([Turn([REPLY], seconds=1)], [theirs]) == pytest.approx(expected)


def test_the_fastest_mode_of_the_peer_counts_and_a_far_slower_one_sits_out():
    seconds = {OURS: 1, PLAIN: 2, "close": 3.3, "fast": 3, "slow": 4}
    cell = Cell(1, turns={name: [Turn([REPLY], each)] for name, each in seconds.items()})
    assert cell.best_peer == "fast"
    assert set(cell.run_round(dict.fromkeys(seconds, lambda _: REPLY), EXAMPLES)) == set(seconds) - {"slow"}


@pytest.mark.parametrize(
    ("system", "change", "message"),
    [
        (PLAIN, {"token_ids": (2,)}, "speculation changed"),
        ("peer", {"prompt_tokens": 6}, "different lengths"),
    ],
)
def test_unequal_work_ends_the_run(system, change, message):
    systems = dict.fromkeys((OURS, PLAIN, "peer"), lambda _: REPLY)
    with pytest.raises(SystemExit, match=message):
        Cell(1).run_round(systems | {system: lambda _: replace(REPLY, **change)}, EXAMPLES)


def test_the_interval_of_paired_ratios_narrows_with_more_pairs():
    few, many = (mean_and_interval([1.1, 1 / 1.1] * pairs) for pairs in (4, 100))
    assert few[0] == pytest.approx(1) == many[0]
    assert few[1] < 0.98 < many[1] < many[2] < 1.02 < few[2]
