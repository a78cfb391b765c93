"""Embed and each use of Classify. A result is an array of numbers."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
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


def entity_numbers(entities: Iterable[tuple[int, int, float]]) -> list[float]:
    """The start, end and score of each entity in one vector, which is never empty."""
    return [0, *chain.from_iterable(entities)]


@dataclass(frozen=True)
class Entities:
    inputs: list[str]

    def grpc(self, server: Connection) -> Any:
        request = pb.ClassifyRequest(inputs=[pb.ClassifyInput(text=text) for text in self.inputs])
        return self._numbers(server.stub.Classify(request))

    def http(self, server: Connection) -> Any:
        reply = server.post("/", {"inputs": self.inputs, "parameters": {"aggregation_strategy": "simple"}})
        return entity_numbers((each["start"], each["end"], each["score"]) for each in chain(*reply))

    def client(self, server: Connection) -> Any:
        return self._numbers(server.client.classify(self.inputs))

    def _numbers(self, reply: Any) -> Any:
        entities = (entity for each in reply.classifications for entity in each.entities)
        return entity_numbers((each.start, each.end, each.score) for each in entities)


@dataclass(frozen=True)
class ZeroShot:
    """A result has each text's probabilities, from the highest down."""

    inputs: list[str]
    labels: list[str]

    def grpc(self, server: Connection) -> Any:
        inputs = [pb.ClassifyInput(text=text) for text in self.inputs]
        reply = server.stub.Classify(pb.ClassifyRequest(inputs=inputs, candidate_labels=self.labels))
        return [sorted(each.probabilities, reverse=True) for each in reply.classifications]

    def http(self, server: Connection) -> Any:
        reply = server.post("/", {"inputs": self.inputs, "parameters": {"candidate_labels": self.labels}})
        return [[each["score"] for each in labels] for labels in reply]

    def client(self, server: Connection) -> Any:
        reply = server.client.classify(self.inputs, candidate_labels=self.labels)
        return [sorted(each.probabilities, reverse=True) for each in reply.classifications]
