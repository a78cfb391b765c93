"""Hugging Face's own client and `POST /`, against what gRPC answers."""

import json

import pytest
from huggingface_hub.errors import ValidationError

from tests.http.clients import HELLO, call, hub_client, prompted, serve
from tests.support.models.scripted import prompt_for
from tokenwire_server.api.reply import Chunk
from tokenwire_server.serving.service import Service

SAMPLED = {"max_new_tokens": 12, "seed": 7, "temperature": 0.9, "top_k": 30, "top_p": 0.9}
SAMPLED |= {"repetition_penalty": 1.2, "frequency_penalty": 0.3}
CITY = {"enum": ["Zürich", "東京"]}


@pytest.fixture
def client(llama):
    with hub_client(llama) as client:
        yield client


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"do_sample": True}, {}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"return_full_text": True}, {"echo_prompt": True}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"truncate": 5}, {}),
        ({"adapter_id": "team/tuned"}, {"adapter": "team/tuned"}),
        ({"grammar": {"type": "regex", "value": "[a-f]{4}"}}, {"regex": "[a-f]{4}"}),
        ({"grammar": {"type": "json", "value": CITY}}, {"json_schema": CITY}),
        ({"grammar": {"type": "json", "value": json.dumps(CITY)}}, {"json_schema": CITY}),
        ({"grammar": {"type": "json_schema", "value": {"name": "a", "schema": CITY}}}, {"json_schema": CITY}),
    ],
    ids=lambda options: "-".join(options),
)
def test_a_text_is_grpcs(llama, client, theirs, ours):
    expected = llama.client.generate("Once", **SAMPLED | ours).text
    assert client.text_generation("Once", **SAMPLED | theirs) == expected
    assert "".join(client.text_generation("Once", stream=True, **SAMPLED | theirs)) == expected


def test_a_chat_is_grpcs_by_each_way_to_send_one(llama, client):
    expected = llama.client.generate(messages=HELLO, max_new_tokens=12, seed=7).text
    options = {"max_tokens": 12, "seed": 7}
    assert client.chat_completion(HELLO, **options).choices[0].message.content == expected
    parts = client.chat_completion(HELLO, stream=True, **options)
    assert "".join(part.choices[0].delta.content for part in parts) == expected
    assert (
        call(llama, "/", {"messages": HELLO, **options}).json["choices"][0]["message"]["content"] == expected
    )
    body = {"inputs": HELLO, "parameters": {"max_new_tokens": 12, "seed": 7}}
    assert call(llama, "/", body).json == [{"generated_text": expected}]


def test_a_chats_schema_as_the_client_rewrites_it(client):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = client.chat_completion(HELLO, response_format=form, seed=1)
    assert json.loads(reply.choices[0].message.content) in CITY["enum"]


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        ("special", {}, "eos_token"),
        ("user", {"stop": ["\nUser:"]}, "stop_sequence"),
        ("unicode", {"max_new_tokens": 3}, "length"),
    ],
)
def test_details(scripted, script, options, reason):
    prompt, options = prompt_for(script), {"seed": 4, "temperature": 0, **options}
    expected = scripted.client.generate(prompt, top_logprobs=0, **options)
    with hub_client(scripted) as client:
        whole = client.text_generation(prompt, details=True, **options)
        events = list(client.text_generation(prompt, details=True, stream=True, **options))
    for reply, tokens in ((whole, whole.details.tokens), (events[-1], [event.token for event in events])):
        details = reply.details
        assert (reply.generated_text, details.finish_reason, details.seed) == (expected.text, reason, 4)
        assert (details.generated_tokens, tuple(token.id for token in tokens)) == (
            len(tokens),
            expected.token_ids,
        )
        assert [token.logprob for token in tokens] == pytest.approx(
            [entry.logprob for entry in expected.logprobs]
        )
    assert [token.text for token in whole.details.tokens if token.special] == ["<|turn|>", "</s>"] * (
        script == "special"
    )
    assert {(event.generated_text, event.details) for event in events[:-1]} == {(None, None)}


def test_a_slow_reader_who_drops_special_tokens_loses_no_text(scripted, monkeypatch):
    stream = Service.stream

    async def merged(*arguments, **options):
        yield Chunk.join([chunk async for chunk in stream(*arguments, **options)])

    monkeypatch.setattr(Service, "stream", merged)
    events = call(
        scripted, "/", {"inputs": "go 7", "parameters": {"stream": True, "do_sample": False}}
    ).events
    assert [event["index"] for event in events] == [1, 2, 3, 4]
    assert "".join(event["token"]["text"] for event in events if not event["token"]["special"]) == "onetwo"


def test_both_names_for_stops(scripted):
    for parameters in (
        {"stop": "er", "stop_sequences": ["more"]},
        {"stop": "more", "stop_sequences": ["er"]},
    ):
        body = {"inputs": prompt_for("user"), "parameters": {"do_sample": False, **parameters}}
        assert call(scripted, "/", body).json == [{"generated_text": "Hi\nUs"}]


def test_do_sample_samples_where_the_default_is_greedy(checkpoints, tmp_path):
    (tmp_path / "site.toml").write_text("[defaults]\ntemperature = 0\nmax_new_tokens = 12")
    with (
        serve(checkpoints["llama"], "--config", tmp_path / "site.toml") as server,
        hub_client(server) as client,
    ):
        greedy, sampled = (server.client.generate("Once", seed=1, temperature=t).text for t in (0, 1))
        assert greedy != sampled
        assert [client.text_generation("Once", seed=1, do_sample=how) for how in (None, True)] == [
            greedy,
            sampled,
        ]


def test_the_client_reads_errors_and_health(client):
    assert client.health_check()
    for stream in (False, True):
        with pytest.raises(ValidationError, match=r"parameters\.best_of: is not supported"):
            client.text_generation("Once", best_of=2, stream=stream)


def test_truncate_keeps_the_start_token_and_the_end(llama):
    response = call(llama, "/", prompted("/", "Once upon", truncate=5, seed=7, max_tokens=6))
    assert response.json == [{"generated_text": llama.client.generate("upon", seed=7, max_new_tokens=6).text}]
    assert json.loads(response.headers["x-tokenwire"])["truncated_prompt_tokens"] == 5


def test_inputs_may_be_token_ids(llama):
    token_ids = list(llama.client.tokenize("Once").token_ids)
    replies = [
        call(llama, "/", prompted("/", source, seed=7, max_tokens=6)) for source in (token_ids, "Once")
    ]
    assert (replies[0].status, replies[0].json) == (200, replies[1].json)


def test_tgis_routes(scripted):
    body = {"inputs": prompt_for("thai"), "parameters": {"do_sample": False}}
    assert call(scripted, "/generate", body).json == {"generated_text": "สวัสดีครับ"}
    events = call(scripted, "/generate_stream", body).events
    assert [event["token"]["text"] for event in events if not event["token"]["special"]][-1].endswith("ครับ")
    assert (events[-1]["generated_text"], events[-1]["details"]["finish_reason"]) == ("สวัสดีครับ", "eos_token")
    for path in ("/generate", "/generate_stream"):
        assert call(scripted, path, {}).json == {"error": "inputs: is required", "error_type": "validation"}


def test_the_longest_prompt_that_info_names_is_the_longest_served(scripted, checkpoints):
    with hub_client(scripted) as client:
        info = client.get_endpoint_info()
    assert (info["model_id"], info["max_concurrent_requests"]) == (str(checkpoints["scripted"]), 3)
    lengths = (info["max_input_tokens"], info["max_total_tokens"])
    assert [call(scripted, "/generate", {"inputs": [9] * length}).status for length in lengths] == [200, 400]


def test_a_list_of_inputs(llama):
    prompts, parameters = ["Hi", "The tide"], {"max_new_tokens": 4, "seed": 1}
    texts = [llama.client.generate(prompt, **parameters).text for prompt in prompts]
    assert call(llama, "/", {"inputs": prompts, "parameters": parameters}).json == [
        [{"generated_text": text}] for text in texts
    ]
    assert call(llama, "/", {"inputs": ["Hi", "tide " * 999]}).message.startswith("inputs[1]: has ")
    assert call(llama, "/generate_stream", {"inputs": prompts}).message.startswith(
        "inputs: must be one prompt"
    )


def test_summarization_and_translation(checkpoints):
    with serve(checkpoints["t5"]) as server:
        client, long = hub_client(server), "tide " * 999
        # An encoder-decoder model's max_length counts its start token.
        expected = server.client.generate(
            long, max_new_tokens=5, min_new_tokens=3, num_beams=2, truncation="keep_start"
        )
        settings = {"max_length": 6, "min_length": 4, "num_beams": 2}
        summary = client.summarization(long, generate_parameters=settings, truncation="only_first")
        assert summary.summary_text == expected.text != ""
        text = server.client.generate("Hi").text
        assert client.translation("Hi").translation_text == client.text_generation("Hi") == text
        assert [each["summary_text"] for each in call(server, "/", {"inputs": ["Hi", "Hi"]}).json] == [
            text
        ] * 2
        twice = {"inputs": "Hi", "parameters": {"top_k": 1, "generate_parameters": {"top_k": 2}}}
        assert call(server, "/", twice).message == "parameters.top_k: is in generate_parameters too"


def test_a_decoder_that_summarizes(checkpoints):
    with serve(checkpoints["scripted"], "--reply-shape", "summary_text") as server:
        text = server.client.generate(prompt := prompt_for("thai")).text
        assert dict(hub_client(server).summarization(prompt)) == {"summary_text": text}
        assert call(server, "/", {"inputs": [prompt]}).json == [{"summary_text": text}]


def test_tgis_tokenize(llama):
    text = "The tide, 📦"
    tokens = call(llama, "/tokenize", {"inputs": text, "parameters": {"max_new_tokens": 5}}).json
    assert tuple(each["id"] for each in tokens) == llama.client.tokenize(text).token_ids
    assert [each["text"] for each in tokens] == [text[each["start"] : each["stop"]] for each in tokens]
    assert (tokens[0]["text"], tokens[1]["start"], tokens[-1]["stop"]) == ("", 0, len(text))
