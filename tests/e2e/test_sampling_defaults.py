"""What a request gets where it sets nothing: `generate`'s values, under the tables and the route's own."""

import json
import logging

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.http.clients import CHAT, COMPLETIONS, HELLO, RESPONSES, call, prompted, serve
from tests.support.models.checkpoints import save_random, with_settings
from tests.support.models.reference import Reference
from tests.support.server import Server
from tokenwire import InvalidRequestError
from tokenwire_server.api.errors import LoadError, StartupError
from tokenwire_server.api.request import Sampling
from tokenwire_server.config.reading import read_config
from tokenwire_server.models.files.generation_settings import in_effect, read_settings

QUICK = ("--backend", "generate")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3, "top_p": 0.5, "repetition_penalty": 1.5},
        {"do_sample": True},
        {"do_sample": True, "temperature": 2.0, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.5},
    ],
    ids=str,
)
def test_the_defaults_are_the_values_that_generate_uses(checkpoints, tmp_path, settings):
    model = AutoModelForCausalLM.from_pretrained(
        with_settings(checkpoints["llama"], tmp_path / "m", **settings)
    )
    used = {}

    def record(model, input_ids, generation_config, **_):
        used.update(generation_config.to_dict())

    model.generate(torch.tensor([[5]]), max_new_tokens=1, custom_generate=record)
    ours = Sampling().overlaid(read_settings(settings)[0])
    assert ours.temperature == (used["temperature"] if used["do_sample"] else 0)
    for name in ("top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "num_beams", "length_penalty"):
        assert getattr(ours, name) == (used[name] or 0), name


def test_every_setting_of_transformers_is_applied_or_refused_by_its_name():
    names = in_effect(dict.fromkeys(GenerationConfig().to_dict(), 2))
    assert {"sequence_bias", "num_beams", "eta_cutoff", "guidance_scale", "max_time"} <= names.keys()
    plain = read_settings({"do_sample": True})
    for name in names.keys() - {"do_sample"}:
        try:
            outcome = read_settings({"do_sample": True, name: 2})
        except LoadError as error:
            outcome = str(error)
        assert name in outcome if isinstance(outcome, str) else outcome != plain, name


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eta_cutoff": 0.01}, "sets eta_cutoff = 0.01, which this server cannot apply"),
        ({"bad_words_ids": [[]]}, r"bad_words_ids cannot be \[\[\]\]"),
        ({"forced_eos_token_id": 999}, "forced_eos_token_id: token id 999 is not in"),
        ({"do_sample": True, "num_beams": 2}, "num_beams: must be 1 with a temperature above 0"),
    ],
)
def test_a_setting_that_cannot_be_applied_stops_the_start(checkpoints, tmp_path, settings, cause):
    with pytest.raises(StartupError, match=cause):
        Server(with_settings(checkpoints["llama"], tmp_path / "m", **settings))


def test_it_is_greedy_unless_a_request_or_an_adapter_samples(fine_tunes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenwire_server")
    folder = with_settings(fine_tunes["llama"].folder, tmp_path / "m", temperature=5.0)
    adapter = with_settings(fine_tunes["rslora"].folder, tmp_path / "a", do_sample=True)
    with serve(folder, *QUICK, f"--adapter=mine={adapter}") as server:

        def ask(**options):
            return server.client.generate("Hello", max_new_tokens=12, top_logprobs=0, seed=1, **options)

        Reference(folder).answer({"prompt": "Hello"}).check(ask())
        assert ask(temperature=5).token_ids != ask().token_ids
        body = prompted("/", "Hello", max_tokens=12, seed=1, do_sample=True)
        assert call(server, "/", body).json == [{"generated_text": ask(temperature=5).text}]
        sampled, hot, greedy = (ask(adapter="mine", temperature=value).token_ids for value in (None, 5, 0))
        assert sampled == hot != greedy
    assert f"{folder}: greedy decoding by default" in caplog.text
    assert f"{adapter}: sampling by default; temperature 5.0 from the checkpoint" in caplog.text


@pytest.mark.parametrize(
    ("saved", "table", "top_k"), [({}, "", 0), ({"top_k": 50}, "", 50), ({}, "temperature = 0.7", 50)]
)
def test_openais_routes_have_a_top_k_only_if_it_was_set(checkpoints, tmp_path, saved, table, top_k):
    (tmp_path / "c.toml").write_text(f"[defaults]\n{table}")
    folder = with_settings(checkpoints["llama"], tmp_path / "m", **saved)
    with serve(folder, "--config", tmp_path / "c.toml") as server:

        def ask(path, **sampling):
            reply = call(
                server, path, prompted(path, "Hi", max_tokens=12, temperature=9, seed=1, **sampling)
            ).json
            return (
                reply["output"][0]["content"]
                if path == RESPONSES
                else reply
                if path == "/"
                else reply["choices"]
            )

        for path in (CHAT, COMPLETIONS, RESPONSES):
            assert ask(path) == ask(path, top_k=top_k) != ask(path, top_k=50 - top_k)
        assert ask("/") == ask("/", top_k=50) != ask("/", top_k=0)


def test_several_replies_without_a_temperature_sample_at_1(checkpoints):
    with serve(checkpoints["llama"]) as server:

        def texts(**fields):
            reply = call(server, CHAT, {"messages": HELLO, "max_tokens": 12, "n": 4, "seed": 1, **fields})
            return [choice["message"]["content"] for choice in reply.json["choices"]]

        assert texts() == texts(temperature=1)
        assert (len(set(texts())), len(set(texts(temperature=0)))) == (4, 1)


def test_without_a_limit_a_chat_gets_the_context_and_a_raw_prompt_512(tmp_path):
    save_random(tmp_path, "llama", max_position_embeddings=700)
    with Server(tmp_path) as server:
        raw = server.client.generate("Hello", ignore_eos=True).summary
        assert (raw.usage.completion_tokens, raw.finish_reason) == (512, "max_tokens")
        chat = server.client.generate(messages=HELLO, ignore_eos=True).summary
        assert (chat.usage.prompt_tokens + chat.usage.completion_tokens, chat.finish_reason) == (
            700,
            "context_full",
        )
        turns = [*HELLO, {"role": "assistant", "content": "Hi"}] * 40 + HELLO
        cut = server.client.generate(messages=turns, truncation="keep_end", ignore_eos=True).summary
        assert 310 < cut.usage.prompt_tokens <= 350 <= cut.usage.completion_tokens
        long_turn = [{"role": "user", "content": "a" * 600}]
        kept = server.client.generate(messages=[*turns[:2], *long_turn], truncation="keep_end").summary.usage
        assert kept.prompt_tokens == len(server.client.tokenize(messages=long_turn).token_ids)


def test_max_length_counts_the_prompt_and_gives_way_to_max_new_tokens(checkpoints, tmp_path):
    with Server(with_settings(checkpoints["llama"], tmp_path / "m", max_length=40)) as server:
        for source in (
            {"prompt": "Hello"},
            {"messages": HELLO},
            {"prompt": "a" * 50, "truncation": "keep_end"},
        ):
            usage = server.client.generate(**source, ignore_eos=True).summary.usage
            assert usage.prompt_tokens + usage.completion_tokens == 40
        with pytest.raises(InvalidRequestError, match="max_length of 40 leaves no room"):
            server.client.generate("a" * 50)
        assert len(server.client.generate("a" * 50, max_new_tokens=3, ignore_eos=True).token_ids) == 3


def test_an_ordinary_word_in_config_json_ends_no_reply(checkpoints, tmp_path):
    folder = with_settings(checkpoints["llama"], tmp_path / "m", eos_token_id=1)
    plain = Reference(folder).answer({"prompt": "Hello"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": plain.token_ids[2]}))
    with Server(folder) as server:
        expected = Reference(folder).answer({"prompt": "Hello"})
        assert expected == plain
        expected.check(server.client.generate("Hello", max_new_tokens=12, top_logprobs=0))


@pytest.mark.parametrize(
    ("text", "defaults"),
    [
        ('sampling_defaults = "transformers"\n[defaults]\ntop_k = 7', {"top_k": 7}),
        ('sampling-defaults = "tokenwire"\n[defaults]\ntop_k = 7', {"top_k": 7, "temperature": 0.7}),
        ('sampling_defaults = "tokenwire"\n[fixed]\ntemperature = 0', {}),
    ],
)
def test_a_stored_config_with_sampling_defaults_still_opens(tmp_path, text, defaults):
    (tmp_path / "c.toml").write_text(f"strip = true\n{text}")
    config = read_config(["--model", "m", "--config", str(tmp_path / "c.toml")], {})
    assert (config.strip, config.defaults.sampling) == (True, defaults)
