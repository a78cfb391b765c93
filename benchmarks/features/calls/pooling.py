"""Embed, Classify and rerank. A result has a vector of numbers for each input."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.features.connection import Connection
from tokenwire.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Embed:
    inputs: list[str]

    def grpc(self, server: Connection) -> Any:
        request = pb.EmbedRequest(inputs=[pb.EmbedInput(text=text) for text in self.inputs])
        return [each.values for each in server.stub.Embed(request).embeddings]

    def http(self, server: Connection) -> Any:
        """Asks for base64, as OpenAI's client does."""
        reply = server.post("/v1/embeddings", {"input": self.inputs, "encoding_format": "base64"})
        return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]]

    def client(self, server: Connection) -> Any:
        return server.client.embed(self.inputs).vectors


@dataclass(frozen=True)
class Classify:
    inputs: list[str]

    def grpc(self, server: Connection) -> Any:
        request = pb.ClassifyRequest(inputs=[pb.ClassifyInput(text=text) for text in self.inputs])
        return [each.scores for each in server.stub.Classify(request).classifications]

    def http(self, server: Connection) -> Any:
        return [each["scores"] for each in server.post("/classify", {"input": self.inputs})["data"]]

    def client(self, server: Connection) -> Any:
        return [each.scores for each in server.client.classify(self.inputs).classifications]


@dataclass(frozen=True)
class Rerank:
    query: str
    documents: list[str]

    @property
    def inputs(self) -> list[tuple[str, str]]:
        return [(self.query, document) for document in self.documents]

    def grpc(self, server: Connection) -> Any:
        pairs = [pb.ClassifyInput(pair=pb.TextPair(first=self.query, second=each)) for each in self.documents]
        return [
            each.scores for each in server.stub.Classify(pb.ClassifyRequest(inputs=pairs)).classifications
        ]

    def http(self, server: Connection) -> Any:
        results = server.post("/v1/rerank", {"query": self.query, "documents": self.documents})["results"]
        return [[each["relevance_score"]] for each in sorted(results, key=lambda each: each["index"])]

    def client(self, server: Connection) -> Any:
        return [each.scores for each in server.client.classify(self.inputs).classifications]
