"""The calls that read a text: Score, prompt logprobs, Tokenize and `eval`. A result is a list of numbers."""

import json
from dataclasses import dataclass
from typing import Any

from benchmarks.features.calls.generation import Json, chat_message, new_salt
from benchmarks.features.connection import Connection
from tokenwire.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Score:
    prompt: str
    candidates: list[str]

    def grpc(self, server: Connection) -> Any:
        candidates = [pb.Candidate(text=text) for text in self.candidates]
        request = pb.ScoreRequest(
            prompt=self.prompt, candidates=candidates, open_ended=True, cache_salt=new_salt()
        )
        return [each.logprob for each in server.stub.Score(request).scores]

    def client(self, server: Connection) -> Any:
        reply = server.client.score(
            self.prompt, candidates=self.candidates, open_ended=True, cache_salt=new_salt()
        )
        return [each.logprob for each in reply.scores]


@dataclass(frozen=True)
class PromptLogprobs:
    """The first token has no logprob, and is left out."""

    prompt: str

    def grpc(self, server: Connection) -> Any:
        sampling, output = pb.SamplingParams(max_new_tokens=1), pb.OutputOptions(prompt_logprobs=True)
        request = pb.GenerateRequest(
            prompt=self.prompt, sampling=sampling, output=output, cache_salt=new_salt()
        )
        return [each.logprob for each in server.stub.Generate(request).prompt_logprobs[1:]]

    def http(self, server: Connection) -> Any:
        body = {"prompt": self.prompt, "max_tokens": 0, "echo": True, "logprobs": 0, "user": new_salt()}
        return server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:]

    def client(self, server: Connection) -> Any:
        reply = server.client.generate(
            self.prompt, max_new_tokens=1, prompt_logprobs=True, cache_salt=new_salt()
        )
        return [each.logprob for each in reply.prompt_logprobs[1:]]

    def command(self, server: Connection) -> Any:
        flags = ("--raw", "--max-new-tokens=1", "--prompt-logprobs", "--cache-salt", new_salt())
        reply = server.command("generate", "-", *flags, stdin=self.prompt)
        return [each["logprob"] for each in reply["prompt_logprobs"][1:]]


@dataclass(frozen=True)
class Tokenize:
    prompt: str

    def grpc(self, server: Connection) -> Any:
        return server.stub.Tokenize(pb.TokenizeRequest(prompt=self.prompt)).token_ids

    def http(self, server: Connection) -> Any:
        return server.post("/tokenize", {"prompt": self.prompt})["tokens"]

    def client(self, server: Connection) -> Any:
        return server.client.tokenize(self.prompt).token_ids

    def command(self, server: Connection) -> Any:
        return server.command("tokenize", "-", "--raw", stdin=self.prompt)["token_ids"]


@dataclass(frozen=True)
class TokenizeChat:
    messages: list[Json]
    tools: list[Json]

    def grpc(self, server: Connection) -> Any:
        return server.stub.Tokenize(
            pb.TokenizeRequest(chat=chat_message(self.messages, self.tools))
        ).token_ids

    def http(self, server: Connection) -> Any:
        return server.post("/tokenize", {"messages": self.messages, "tools": self.tools})["tokens"]

    def client(self, server: Connection) -> Any:
        return server.client.tokenize(messages=self.messages, tools=self.tools).token_ids


@dataclass(frozen=True)
class Evaluate:
    """The loss and the share of exact matches."""

    examples: list[tuple[str, str]]  # a prompt and its completion
    new_tokens: int

    def command(self, server: Connection) -> Any:
        rows = (json.dumps({"prompt": prompt, "completion": gold}) for prompt, gold in self.examples)
        reply = server.command("eval", "-", f"--max-new-tokens={self.new_tokens}", stdin="\n".join(rows))
        [model] = reply["models"]
        return [model["loss"]["value"], model["exact_match"]["value"]]
