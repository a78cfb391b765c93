"""Every family answers through gRPC as transformers does, on the path that the docs give it."""

from functools import partial

import pytest

from tests.support.models.families import ADAPTERS, batched_adapters
from tests.support.models.family_configs import FAMILIES
from tests.support.models.family_table import NATIVE, ROW_OF
from tests.support.server import Server


def path_of(server):
    info = server.client.info()
    return info.runner or info.backend


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_and_its_loras_need_no_flag(families, name):
    row = ROW_OF[name]
    paths = {f"{name}_lora": row.lora_path}
    for served in (name, *(adapter for adapter, (base, _) in ADAPTERS.items() if base == name)):
        with Server(families[served].folder) as server:
            families[served].check(server.client.generate)
            assert path_of(server) == paths.get(served, row.path)


@pytest.mark.parametrize(
    ("name", "runner"),
    [(name, "native") for name in NATIVE]
    + [(name, "torch") for name, row in ROW_OF.items() if row.path != "generate"],
)
def test_named_adapters_mix_with_the_base_and_reuse_only_their_own_prefixes(families, name, runner):
    tunes = {adapter: families[adapter] for adapter in batched_adapters(name)}
    flags = [word for adapter, tune in tunes.items() for word in ("--adapter", f"{adapter}={tune.folder}")]
    with Server(families[name].folder, "--runner", runner, *flags) as server:
        ask = partial(server.client.generate, temperature=0, top_logprobs=0)
        calls, answers = [], []
        for adapter, tune in {"": families[name], **tunes}.items():
            for case, answer in zip(tune.cases, tune.answers, strict=True):
                calls.append(partial(ask, **case, adapter=adapter, max_new_tokens=len(answer.token_ids)))
                answers.append(answer)
        for repeated in (False, True):
            replies, steps = server.together(calls)
            assert steps < 2 * len(answers[0].token_ids)
            for answer, reply in zip(answers, replies, strict=True):
                answer.check(reply)
                assert reply.summary.usage.cached_prompt_tokens or not repeated
