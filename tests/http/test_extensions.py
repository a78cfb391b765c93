"""What vLLM's callers add to OpenAI's bodies: constraints, token ids, usage in each event and scoring."""

import pytest

from tests.http.clients import CHAT, COMPLETIONS, HELLO, RESPONSES, call, prompted

SAMPLED = {"seed": 7, "max_tokens": 6}
CITY = {"enum": ["Zürich", "東京"]}
DIGITS = 'start: "n=" /[0-9]{2}/'


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"structured_outputs": {"regex": "[a-f]{4}"}}, {"regex": "[a-f]{4}"}),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, {"choices": ["yes", "no"]}),
        ({"structured_outputs": {"grammar": DIGITS}}, {"lark_grammar": DIGITS}),
        ({"structured_outputs": {"json": CITY}}, {"json_schema": CITY}),
        ({"top_k": -1, "temperature": 5}, {"top_k": 0, "temperature": 5}),
        ({"typical_p": 0.2, "temperature": 5}, {"typical_p": 0.2, "temperature": 5}),
    ],
    ids=["regex", "choice", "grammar", "json", "top_k", "typical_p"],
)
def test_each_route_answers_as_grpc_does(llama, theirs, ours):
    def reply(path):
        return call(llama, path, prompted(path, "Hello", **SAMPLED, **theirs)).json

    text = llama.client.generate("Hello", seed=7, max_new_tokens=6, **ours).text
    assert reply(COMPLETIONS)["choices"][0]["text"] == reply("/generate")["generated_text"] == text
    text = llama.client.generate(messages=HELLO, seed=7, max_new_tokens=6, **ours).text
    assert reply(CHAT)["choices"][0]["message"]["content"] == text
    assert reply(RESPONSES)["output"][0]["content"][0]["text"] == text


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_token_ids_come_back_if_asked_for(llama, path):
    source = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    prompt_ids = list(llama.client.tokenize(**source).token_ids)
    token_ids = list(llama.client.generate(**source, seed=7, max_new_tokens=6).token_ids)
    body = source | SAMPLED | {"return_token_ids": True}
    for events in ([call(llama, path, body).json], call(llama, path, body | {"stream": True}).events[:-1]):
        choices = [event["choices"][0] for event in events]
        assert [token_id for choice in choices for token_id in choice.get("token_ids", ())] == token_ids
        first, *rest = [holder.get("prompt_token_ids") for holder in (events if path == CHAT else choices)]
        assert (first, any(rest)) == (prompt_ids, False)
    assert "token_ids" not in call(llama, path, source | SAMPLED).text


def test_usage_in_every_event(llama):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = prompted(COMPLETIONS, "Once", n=2, ignore_eos=True, return_token_ids=True, **SAMPLED)
    *events, last, _ = call(llama, COMPLETIONS, body | {"stream": True, "stream_options": options}).events
    so_far = 0
    for event in events:
        so_far += len(event["choices"][0]["token_ids"])
        assert (event["usage"]["prompt_tokens"], event["usage"]["completion_tokens"]) == (5, so_far)
    assert (so_far, last["choices"], last["usage"]) == (12, [], events[-1]["usage"])


def test_echo_with_no_new_token_scores_the_prompt_alone(llama):
    expected = llama.client.generate("Once", max_new_tokens=1, prompt_logprobs=True).prompt_logprobs
    body = {"prompt": ["Once", "Twice"], "max_tokens": 0, "echo": True, "logprobs": 1}
    reply = call(llama, COMPLETIONS, body).json
    *events, _ = call(llama, COMPLETIONS, body | {"stream": True}).events
    streamed = sorted((event["choices"][0] for event in events), key=lambda choice: choice["index"])
    for choices in (reply["choices"], streamed):
        assert [(c["text"], c["finish_reason"]) for c in choices] == [("Once", "length"), ("Twice", "length")]
        scores = choices[0]["logprobs"]["token_logprobs"]
        assert scores == pytest.approx([entry.logprob for entry in expected], abs=1e-4)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (11, 0)
