"""Greedy replies of a fixed length, to a prompt, a picture or a chat. A result is the reply's text."""

import base64
import json
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.features.connection import Connection
from tokenwire.v1 import inference_pb2 as pb

Json = dict[str, Any]
_ROLES = {"user": pb.ROLE_USER, "assistant": pb.ROLE_ASSISTANT}


def new_salt() -> str:
    """Under a new salt, the server's caches hold nothing for a call."""
    return uuid.uuid4().hex


def chat_message(messages: list[Json], tools: list[Json]) -> pb.Chat:
    functions = [tool["function"] for tool in tools]
    return pb.Chat(
        messages=[pb.Message(role=_ROLES[each["role"]], content=each["content"]) for each in messages],
        tools=[
            pb.Tool(
                name=each["name"],
                description=each["description"],
                parameters_json_schema=json.dumps(each["parameters"]),
            )
            for each in functions
        ],
    )


def run_batch(server: Connection, rows: list[Json]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.jsonl")
        server.command("batch", "-", "-o", str(out), "--raw", stdin="\n".join(map(json.dumps, rows)))
        return [json.loads(line)["text"].strip() for line in out.read_text().splitlines()]


@dataclass(frozen=True, kw_only=True)
class _Generation:
    new_tokens: int

    @property
    def lengths(self) -> Json:
        return {"min_new_tokens": self.new_tokens, "max_new_tokens": self.new_tokens}

    def _salt(self) -> str:
        return new_salt()

    def _grpc(self, server: Connection, **source: Any) -> Any:
        sampling = pb.SamplingParams(**self.lengths)
        request = pb.GenerateRequest(**source, sampling=sampling, cache_salt=self._salt())
        return server.stub.Generate(request).text.strip()

    def _http(self, server: Connection, **source: Any) -> Any:
        body = source | {"min_tokens": self.new_tokens, "max_tokens": self.new_tokens}
        body |= {"prompt_cache_key": salt} if (salt := self._salt()) else {}
        if "prompt" in source:
            return server.post("/v1/completions", body)["choices"][0]["text"].strip()
        return (server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"] or "").strip()

    def _client(self, server: Connection, **source: Any) -> Any:
        return server.client.generate(**source, **self.lengths, cache_salt=self._salt()).text.strip()

    def _command(self, server: Connection, prompt: str, *flags: str) -> Any:
        lengths = (f"--{bound}-new-tokens={self.new_tokens}" for bound in ("min", "max"))
        reply = server.command("generate", "-", *flags, *lengths, "--cache-salt", self._salt(), stdin=prompt)
        return reply["text"].strip()


@dataclass(frozen=True)
class Complete(_Generation):
    prompt: str

    def grpc(self, server: Connection) -> Any:
        return self._grpc(server, prompt=self.prompt)

    def http(self, server: Connection) -> Any:
        return self._http(server, prompt=self.prompt)

    def client(self, server: Connection) -> Any:
        return self._client(server, prompt=self.prompt)

    def command(self, server: Connection) -> Any:
        return self._command(server, self.prompt, "--raw")


@dataclass(frozen=True)
class Describe(_Generation):
    pictures: list[bytes]
    question: str

    def grpc(self, server: Connection) -> Any:
        parts = [*(pb.Part(image=picture) for picture in self.pictures), pb.Part(text=self.question)]
        return self._grpc(server, chat=pb.Chat(messages=[pb.Message(role=pb.ROLE_USER, parts=parts)]))

    def http(self, server: Connection) -> Any:
        urls = (f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}" for picture in self.pictures)
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        content = [*images, {"type": "text", "text": self.question}]
        return self._http(server, messages=[{"role": "user", "content": content}])

    def client(self, server: Connection) -> Any:
        return self._client(server, messages=[{"role": "user", "content": [*self.pictures, self.question]}])

    def command(self, server: Connection) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{index}.jpg") for index in range(len(self.pictures))]
            for path, picture in zip(paths, self.pictures, strict=True):
                path.write_bytes(picture)
            return self._command(server, self.question, *(f"--image={path}" for path in paths))


@dataclass(frozen=True)
class NextTurn(_Generation):
    """A chat whose last message is new. The server and its peer both keep the earlier ones in a KV cache."""

    messages: list[Json]
    tools: list[Json]

    def _salt(self) -> str:
        return ""

    def grpc(self, server: Connection) -> Any:
        return self._grpc(server, chat=chat_message(self.messages, self.tools))

    def http(self, server: Connection) -> Any:
        return self._http(server, messages=self.messages, tools=self.tools)

    def client(self, server: Connection) -> Any:
        return self._client(server, messages=self.messages, tools=self.tools)

    def command(self, server: Connection) -> Any:
        """`generate` takes one turn, so the chat is the only row of a batch."""
        return run_batch(server, [{"messages": self.messages, "tools": self.tools, **self.lengths}])[0]


@dataclass(frozen=True)
class Batch(_Generation):
    prompts: list[str]

    def command(self, server: Connection) -> Any:
        settings = self.lengths | {"cache_salt": self._salt()}
        return run_batch(server, [{"prompt": prompt, **settings} for prompt in self.prompts])
