"""LoRAs on experts, routers and mixers, and the check that several of them share a server."""

from functools import partial

from tests.support.models.families import CASES, random_lora
from tests.support.models.fine_tunes import FineTune
from tests.support.models.reference import Reference

STACKS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
ROUTERS = ["gate.weight", "router.weight", "router.proj.weight"]
# Of gated delta layers, and of Mamba 2 and short convolutions. peft refuses Mamba's out_proj.
MIXERS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj"]
SETTINGS = {
    "whole": {
        "target_parameters": STACKS + ROUTERS,
        "target_modules": ["o_proj", *MIXERS],
        "exclude_modules": ".*vision_tower.*",
    },
    # A stack on its own has another wrapper, and so other tensor names, than it has beside the second.
    "first": {"target_parameters": STACKS[:2], "target_modules": [], "r": 3, "use_rslora": True},
    "patterns": {
        "target_parameters": [*STACKS[2:], *ROUTERS, "o_proj.weight"],
        "target_modules": [],
        "rank_pattern": {"down_proj": 20},
        "alpha_pattern": {"down_proj": 40, "weight": 4},
    },
}


def save_lora(base, folder, cases=CASES, **settings):
    """Save a LoRA on a base's folder, and return it with peft's answers."""
    model = random_lora(base, **settings)
    model.save_pretrained(folder)
    return answered(base, folder, model, cases)


def answered(base, folder, model, cases=CASES):
    reference = Reference(base, model)
    return FineTune(folder, [reference.answer(case) for case in cases], cases)


def adapter_flags(tunes):
    return [f"--adapter={name}={tune.folder}" for name, tune in tunes.items() if name]


def check_together(server, tunes):
    """Ask each of the tunes, by name, all of its cases at once."""
    assert len({tuple(tune.answers[0].logprobs) for tune in tunes.values()}) == len(tunes)
    ask = partial(server.client.generate, temperature=0, top_logprobs=0)
    calls, answers = [], []
    for name, tune in tunes.items():
        for case, answer in zip(tune.cases, tune.answers, strict=True):
            calls.append(partial(ask, **case, adapter=name, max_new_tokens=len(answer.token_ids)))
            answers.append(answer)
    replies, steps = server.together(calls)
    for answer, reply in zip(answers, replies, strict=True):
        answer.check(reply)
    if server.client.info().backend == "batching":
        assert steps < 2 * max(len(answer.token_ids) for answer in answers)
