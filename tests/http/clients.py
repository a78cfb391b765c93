"""Ways to call a test server's HTTP port. Each is given that server's address, and no other."""

import json
import re
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage

from tests.support.server import PATIENCE, Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]


def serve(model, *flags, **options):
    return Server(model, "--http-listen", "127.0.0.1:0", *flags, **options)


def openai_client(server, key="unused"):
    from openai import OpenAI

    return OpenAI(base_url=f"http://{server.http_address}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def hub_client(server, key="unused"):
    """With a key always, or it would send the one that is saved on this machine."""
    from huggingface_hub import InferenceClient

    return InferenceClient(
        f"http://{server.http_address}", provider="hf-inference", token=key, timeout=PATIENCE
    )


def prompted(path, prompt, **sampling):
    """That route's body for a prompt. `sampling` holds what all routes spell alike, and max_tokens."""
    if path == RESPONSES:
        return {"input": prompt, "max_output_tokens": sampling.pop("max_tokens", None), **sampling}
    if path in ("/", "/generate", "/generate_stream"):
        stream, limit = sampling.pop("stream", None), sampling.pop("max_tokens", None)
        return {"inputs": prompt, "stream": stream, "parameters": {"max_new_tokens": limit, **sampling}}
    source = (
        {"messages": [{"role": "user", "content": prompt}]}
        if path in (CHAT, MESSAGES)
        else {"prompt": prompt}
    )
    return source | sampling


@dataclass
class Response:
    status: int
    headers: HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        *events, rest = self.text.split("\n\n")
        assert not rest
        values = []
        for event in events:
            name, data = re.fullmatch(r"(?:event: (.+)\n)?data: (.+)", event).groups()
            values.append(data if data == "[DONE]" else json.loads(data))
            assert name is None or name == values[-1]["type"]
        return values

    @property
    def message(self):
        """An error's, in either shape."""
        error = self.json["error"]
        return error if isinstance(error, str) else error["message"]


def send(server, path, body=None, headers=None):
    """The open connection. Without a body it is a GET."""
    connection = HTTPConnection(server.http_address, timeout=PATIENCE)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def finish(connection):
    try:
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def call(server, path, body=None, headers=None):
    return finish(send(server, path, body, headers))


def streamed_message(server, body):
    """The message that Anthropic's events add up to. Their order is checked."""
    first, *events, delta, last = call(server, MESSAGES, body | {"stream": True}).events
    assert [e["type"] for e in (first, delta, last)] == ["message_start", "message_delta", "message_stop"]
    blocks, block = first["message"]["content"], None
    for event in events:
        assert event["index"] == len(blocks)
        assert (event["type"] == "content_block_start") == (block is None)
        block = block or event["content_block"]
        for key, more in event.get("delta", {}).items():
            block[key] = block[key] if key == "type" else block.get(key, "") + more
        if event["type"] == "content_block_stop":
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks, block = [*blocks, block], None
    assert block is None
    return (
        first["message"]
        | delta["delta"]
        | {"content": blocks, "usage": delta["usage"], "tokenwire": delta["tokenwire"]}
    )
