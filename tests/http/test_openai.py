"""OpenAI's own client, against what gRPC answers."""

import asyncio
from typing import Literal

import openai
import pydantic
import pytest

from tests.http.clients import CHAT, HELLO, call, hub_client, openai_client, serve
from tests.support.models.checkpoints import SMOL
from tests.support.models.scripted import prompt_for
from tokenwire_server.api.reply import Chunk
from tokenwire_server.serving.service import Service

SAMPLED = {"seed": 7, "temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.3}
OUR_OWN = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True, "stop_token_ids": [9]}


@pytest.fixture(scope="module")
def client(llama):
    with openai_client(llama) as client:
        yield client


@pytest.fixture(scope="module")
def on_script(scripted):
    with openai_client(scripted) as client:
        yield lambda prompt, **options: client.completions.create(
            model="", prompt=prompt, temperature=0, **options
        )


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(**{"model": "tiny", "max_tokens": 12} | options, messages=messages)


def test_a_chat_is_grpcs(llama, client):
    expected = llama.client.generate(
        messages=HELLO, max_new_tokens=12, logit_bias={70: 4}, **SAMPLED, **OUR_OWN
    )
    options = {"logit_bias": {"70": 4}, "extra_body": OUR_OWN, **SAMPLED}
    reply = chat(client, **options)
    *parts, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)

    (choice,) = reply.choices
    assert choice.message.content == "".join(part.choices[0].delta.content for part in parts) == expected.text
    assert [part.choices[0].finish_reason for part in parts] == [*[None] * (len(parts) - 1), "length"]
    assert (choice.finish_reason, choice.logprobs, choice.tokenwire["seed"]) == ("length", None, 7)
    assert (reply.object, last.object, last.choices) == ("chat.completion", "chat.completion.chunk", [])
    prompt = expected.summary.usage.prompt_tokens
    for usage in (reply.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 12, prompt + 12)
    # The client reads anything, so its types are asked whether they agree.
    for each in (reply, *parts, last):
        type(each).model_validate(each.to_dict())


def test_a_completion_is_grpcs(llama, client):
    expected = llama.client.generate("Once", max_new_tokens=12, **SAMPLED).text
    for prompt in ("Once", list(llama.client.tokenize("Once").token_ids)):
        options = {"model": "tiny", "prompt": prompt, "max_tokens": 12, **SAMPLED}
        assert client.completions.create(**options).choices[0].text == expected
        parts = client.completions.create(stream=True, **options)
        assert "".join(part.choices[0].text for part in parts) == expected


def test_a_real_model_answers_both_clients_as_it_does_grpc():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"messages": messages, "model": SMOL, "temperature": 0, "max_tokens": 8}
    with serve(SMOL, "--max-context", 256) as server, openai_client(server) as client:
        expected = server.client.generate(messages=messages, temperature=0, max_new_tokens=8).text
        assert "Paris" in expected
        for create in (client.chat.completions.create, hub_client(server).chat_completion):
            assert create(**options).choices[0].message.content == expected
            assert (
                "".join(part.choices[0].delta.content for part in create(stream=True, **options)) == expected
            )


def test_other_spellings_of_a_chat(llama, client):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "One\nTwo"}]
    reply = chat(client, messages, max_tokens=None, max_completion_tokens=5, seed=1)
    assert (
        reply.choices[0].message.content
        == llama.client.generate(messages=plain, max_new_tokens=5, seed=1).text
    )


@pytest.mark.parametrize(
    ("script", "options", "text", "reason", "our_reason"),
    [
        ("unicode", {}, "你好 🦙 مَرْحَبًا", "stop", "eos"),
        ("user", {"stop": "\nUser:"}, "Hi", "stop", "stop"),
        ("endless", {"max_tokens": 2}, "ticktock", "length", "max_tokens"),
        ("endless", {}, "ticktock" * 45 + "tick", "length", "context_full"),
        ("thai", {"echo": True}, "go 2สวัสดีครับ", "stop", "eos"),
    ],
    ids=["eos", "stop", "max_tokens", "context_full", "echo"],
)
def test_how_a_reply_ends(on_script, script, options, text, reason, our_reason):
    parts = [part.choices[0] for part in on_script(prompt_for(script), stream=True, **options)]
    (whole,) = on_script(prompt_for(script), **options).choices
    assert whole.text == "".join(part.text for part in parts) == text
    for last in (whole, parts[-1]):
        assert (last.finish_reason, last.tokenwire["finish_reason"]) == (reason, our_reason)


def test_the_events_on_the_wire(llama):
    response = call(
        llama, CHAT, {"messages": HELLO, "max_tokens": 3, "stream": True}, {"x-request-id": "a-17"}
    )
    assert (response.headers["content-type"], response.headers["x-request-id"]) == (
        "text/event-stream",
        "a-17",
    )
    *events, done = response.events
    assert (done, events[0]["choices"][0]["delta"]) == ("[DONE]", {"role": "assistant", "content": ""})
    assert {(event["id"], event["model"], "usage" in event) for event in events} == {
        ("chatcmpl-a-17", "tiny", False)
    }


def test_a_chats_logprobs(llama, client):
    expected = llama.client.generate(messages=HELLO, max_new_tokens=12, seed=3, top_logprobs=2).logprobs
    options = {"seed": 3, "logprobs": True, "top_logprobs": 2}
    content = chat(client, **options).choices[0].logprobs.content
    parts = [part.choices[0].logprobs for part in chat(client, stream=True, **options)]
    assert [entry for part in parts if part for entry in part.content] == content
    for ours, theirs in zip(content, expected, strict=True):
        assert (bytes(ours.bytes), ours.logprob) == (
            theirs.token_bytes,
            pytest.approx(theirs.logprob, abs=1e-4),
        )
        assert [bytes(top.bytes) for top in ours.top_logprobs] == [
            top.token_bytes for top in theirs.top_logprobs
        ]


def test_echo_with_logprobs_scores_the_prompt(llama, client):
    expected = llama.client.generate("Once", max_new_tokens=2, seed=3, top_logprobs=3, prompt_logprobs=True)
    options = {"model": "tiny", "prompt": "Once", "max_tokens": 2, "seed": 3, "logprobs": 3}
    scores = client.completions.create(echo=True, **options).choices[0].logprobs
    entries = [*expected.prompt_logprobs, *expected.logprobs]
    assert (scores.tokens[:5], scores.top_logprobs[0]) == (["<s>", *"Once"], None)
    assert scores.token_logprobs == pytest.approx([entry.logprob for entry in entries], abs=1e-4)
    best = [next(iter(top.values())) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx([entry.top_logprobs[0].logprob for entry in entries[1:]], abs=1e-4)
    assert client.completions.create(**options).choices[0].logprobs.tokens == scores.tokens[5:]


def test_offsets_count_the_characters_of_the_text(on_script):
    options = {"prompt": "é 7", "echo": True, "logprobs": 0}
    (choice,) = on_script(**options).choices
    assert choice.text == "é 7onetwo"
    assert choice.logprobs.tokens == ["<s>", "\ufffd", "\ufffd", " ", "7", "one", "<|turn|>", "two", "</s>"]
    parts = [part.choices[0].logprobs for part in on_script(stream=True, **options)]
    streamed = [offset for part in parts for offset in part.text_offset]
    assert choice.logprobs.text_offset == streamed == [0, 0, 1, 1, 2, 3, 6, 6, 9]


def test_offsets_leave_out_sentencepieces_first_space(checkpoints):
    with serve(checkpoints["scripted_sentencepiece"]) as server, openai_client(server) as client:
        (choice,) = client.completions.create(
            model="", prompt="go", temperature=0, echo=True, logprobs=0
        ).choices
    assert (choice.text, choice.logprobs.text_offset) == ("go big world", [0, 0, 0, 1, 2, 6, 12])


def test_each_prompt_gets_n_replies_with_seeds_in_a_row(llama, client):
    prompts, seeds = ["Once", "Twice upon"], [2**63 - 1, -(2**63)]
    expected = [llama.client.generate(p, max_new_tokens=6, seed=seed) for p in prompts for seed in seeds]
    reply = client.completions.create(model="tiny", prompt=prompts, n=2, max_tokens=6, seed=seeds[0])
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(e.text for e in expected)
    )
    assert reply.usage.prompt_tokens == 5 + 11
    assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


def test_the_clients_stream_helper_when_the_first_reply_starts_last(llama, client, monkeypatch):
    expected = [llama.client.generate(messages=HELLO, max_new_tokens=6, seed=seed).text for seed in (0, 1, 2)]
    stream, ended = Service.stream, {seed: asyncio.Event() for seed in range(3)}

    async def backwards(service, raw, record, **options):
        seed = raw.options.sampling["seed"]
        if seed + 1 in ended:
            await ended[seed + 1].wait()
        whole = Chunk.join([chunk async for chunk in stream(service, raw, record, **options)])
        ended[seed].set()
        yield whole

    monkeypatch.setattr(Service, "stream", backwards)
    with client.chat.completions.stream(model="tiny", messages=HELLO, n=3, max_tokens=6, seed=0) as events:
        choices = events.until_done().current_completion_snapshot.choices
    assert [choice.message.content for choice in choices] == expected


class Parcel(pydantic.BaseModel):
    city: Literal["Zürich", "東京"]
    fragile: bool


class Order(pydantic.BaseModel):
    parcel: Parcel
    count: int = pydantic.Field(ge=1, le=9)


def test_parse_gives_a_pydantic_model_and_its_message_can_be_sent_back(llama, client):
    options = {"model": "tiny", "messages": HELLO, "response_format": Order, "seed": 5}
    message = client.chat.completions.parse(**options).choices[0].message
    assert isinstance(message.parsed, Order)
    with client.chat.completions.stream(**options) as events:
        assert events.get_final_completion().choices[0].message.parsed == message.parsed
    plain = [*HELLO, {"role": "assistant", "content": message.content}, *HELLO]
    expected = llama.client.generate(messages=plain, max_new_tokens=12, seed=1).text
    assert chat(client, [*HELLO, message, *HELLO], seed=1).choices[0].message.content == expected


@pytest.mark.parametrize(
    ("form", "constraint"), [("json_object", {"json_schema": {"type": "object"}}), ("text", {})]
)
def test_the_formats_without_a_schema(llama, client, form, constraint):
    expected = llama.client.generate(messages=HELLO, max_new_tokens=12, seed=1, **constraint).text
    assert chat(client, response_format={"type": form}, seed=1).choices[0].message.content == expected


def test_models_and_adapters_by_name(llama, client, checkpoints):
    names = ["tiny", str(checkpoints["llama"]), "team/tuned"]
    assert [model.id for model in client.models.list()] == names
    assert [client.models.retrieve(name).id for name in names] == names
    base, tuned = (
        llama.client.generate(messages=HELLO, max_new_tokens=12, temperature=0, adapter=name).text
        for name in ("", "team/tuned")
    )
    assert base != tuned
    for asked, named, text in [*zip(names, names, [base, base, tuned], strict=True), ("tgi", "tiny", base)]:
        reply = chat(client, model=asked, temperature=0)
        assert (reply.model, reply.choices[0].message.content) == (named, text)
    for unknown in (
        lambda: chat(client, model="tuned", stream=True),
        lambda: client.models.retrieve("tuned"),
    ):
        with pytest.raises(openai.NotFoundError, match=r"the server has tiny, .*team/tuned") as caught:
            unknown()
        assert caught.value.code == "model_not_found"


def test_callers_share_a_prefix_only_if_all_their_labels_agree(client):
    def cached(**labels):
        messages = [{"role": "user", "content": "A private matter. " * 3}]
        return chat(client, messages, max_tokens=1, **labels).usage.prompt_tokens_details.cached_tokens

    callers = [{}, {"user": "a" * 300}, {"safety_identifier": "b"}, {"prompt_cache_key": "k"}]
    callers += [{"prompt_cache_key": "k", "user": "a"}]
    assert [(cached(**labels), cached(**labels)) for labels in callers] == [(0, 64)] * 5


def test_truncation_is_asked_for_and_reported(on_script):
    prompt = "-" * 200 + prompt_for("thai")
    with pytest.raises(openai.BadRequestError, match="shorten it or set truncation"):
        on_script(prompt)
    (choice,) = on_script(prompt, max_tokens=6, extra_body={"truncation": "keep_end"}).choices
    assert (choice.text, choice.tokenwire["truncated_prompt_tokens"]) == ("สวัสดีครับ", 205 - 90)


def test_a_default_of_echoing_leaves_chats_alone(checkpoints, tmp_path):
    (tmp_path / "site.toml").write_text("[defaults]\necho_prompt = true\ntemperature = 0")
    with (
        serve(checkpoints["scripted"], "--config", tmp_path / "site.toml") as server,
        openai_client(server) as client,
    ):
        assert client.completions.create(model="", prompt="go 2").choices[0].text == "go 2สวัสดีครับ"
        assert chat(client, model="").choices[0].message.content == ""
