"""Named adapters on one base."""

import json
import shutil
from functools import partial

import pytest

import tokenwire
from tests.support.devices import PATHS
from tests.support.models.fine_tunes import CASES
from tests.support.models.reference import STORY
from tests.support.server import Server, wait_until

KEY = "an-admin-key"
GREEDY = {"temperature": 0, "max_new_tokens": 12, "top_logprobs": 0}


def flags_for(fine_tunes, *names):
    return [f"--adapter={name}={fine_tunes[name].folder}" for name in names]


@pytest.mark.parametrize(
    ("base", "names"),
    [
        ("llama", ["lora", "rslora", "dora", "head"]),
        ("qwen2", ["dora_with_bias"]),
        ("fp4", ["qdora"]),
        ("dora", ["lora"]),
    ],
)
def test_adapters_and_the_served_model_share_a_batch(fine_tunes, path, base, names):
    with Server(
        fine_tunes[base].folder, *PATHS[path], "--serve-base", *flags_for(fine_tunes, *names)
    ) as server:
        info = server.client.info()
        assert list(info.adapters) == sorted(names)
        fingerprints = {"": info.fingerprint, **info.adapter_fingerprints}
        assert len({*fingerprints.values()} - {""}) == 1 + len(names)
        requests = [(case, name) for case in range(len(CASES)) for name in ("", *names)]
        calls = [
            partial(server.client.generate, **CASES[case], adapter=name, **GREEDY) for case, name in requests
        ]
        replies, steps = server.together(calls)
        alone = server.client.generate(**CASES[0], adapter="@base", **GREEDY)
    fine_tunes["llama" if base == "dora" else base].answers[0].check(alone)
    assert alone.summary.fingerprint == info.base_fingerprint
    assert (info.base_fingerprint == info.fingerprint) == (base != "dora")
    for (case, name), reply in zip(requests, replies, strict=True):
        fine_tunes[name or base].answers[case].check(reply)
        assert reply.summary.fingerprint == fingerprints[name]
    assert path == "generate" or steps < 2 * GREEDY["max_new_tokens"], "the requests did not share steps"


@pytest.fixture
def admin(fine_tunes, path, tmp_path):
    (tmp_path / "keys").write_text(f"{KEY}\n")
    roots = ["--adapter-root", fine_tunes["lora"].folder.parent, "--adapter-root", tmp_path]
    flags = ["--admin-key-file", tmp_path / "keys", *roots, *PATHS[path]]
    with Server(fine_tunes["llama"].folder, *flags, admin_key=KEY) as server:
        yield server


def test_the_prefix_cache_never_crosses_adapters_or_versions(admin, fine_tunes, path):
    def cached_tokens(adapter, expected):
        reply = admin.client.generate(**CASES[1], adapter=adapter, **GREEDY)
        fine_tunes[expected].answers[1].check(reply)
        return reply.summary.usage.cached_prompt_tokens

    admin.client.load_adapter("mine", str(fine_tunes["lora"].folder))
    counts = [cached_tokens("", "llama"), cached_tokens("mine", "lora"), cached_tokens("mine", "lora")]
    admin.client.load_adapter("mine", str(fine_tunes["dora"].folder))
    counts.append(cached_tokens("mine", "dora"))
    assert [count > 0 for count in counts] == [False, False, path != "generate", False]


def test_a_running_request_finishes_on_the_version_that_it_began_with(admin, fine_tunes):
    client = admin.client
    client.load_adapter("mine", str(fine_tunes["lora"].folder))
    second = str(fine_tunes["rslora"].folder)
    with admin.steps(hold_at=3) as steps:
        old = client.stream(**CASES[0], adapter="mine", **GREEDY)
        steps.wait_until_held()
        client.load_adapter("mine", second)
        new = client.stream(**CASES[0], adapter="mine", **GREEDY)
        wait_until(lambda: steps.submitted == 2)
        client.unload_adapter("mine")
    for stream, name in ((old, "lora"), (new, "rslora")):
        assert [i for chunk in stream for i in chunk.token_ids] == fine_tunes[name].answers[0].token_ids
    with pytest.raises(tokenwire.NotFoundError, match="there is no adapter 'mine'; the server has none"):
        client.generate("Hi", adapter="mine")


def test_an_adapters_own_template_defaults_and_end_tokens_apply_to_it_alone(admin, fine_tunes, tmp_path):
    folder = shutil.copytree(fine_tunes["lora"].folder, tmp_path / "own")
    token_ids = fine_tunes["lora"].answers[0].token_ids
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": token_ids[3], "do_sample": False})
    )
    (folder / "chat_template.jinja").write_text("{{ bos_token }}Q: {{ messages[0].content }} A:")
    admin.client.load_adapter("own", "own")

    reply = admin.client.generate(**CASES[0], adapter="own")
    assert list(reply.token_ids) == token_ids[: token_ids.index(token_ids[3]) + 1]
    assert reply.summary.finish_reason == "eos"
    chat = {"messages": [{"role": "user", "content": STORY}]}
    assert admin.client.tokenize(**chat, adapter="own").rendered_prompt == f"<s>Q: {STORY} A:"
    assert admin.client.tokenize(**chat).rendered_prompt.startswith("<s><|turn|>")
    assert token_ids[3] not in admin.client.info().eos_token_ids
