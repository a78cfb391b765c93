"""Callers who cancel, time out, stall and send nonsense, and who know what each should get back."""

import asyncio
import random
from collections import Counter

import grpc

from tests.support.server import PATIENCE
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub

# The name that is loaded and unloaded during the run, and the two adapters that it can stand for.
SWAPPED, SOURCES = "swapped", ("first", "second")
KINDS = {"stream": 5, "unary": 3, "cancel": 2, "deadline": 2, "stall": 1, "invalid": 1}
_INVALID = [
    pb.GenerateRequest(),
    pb.GenerateRequest(prompt="a", sampling={"temperature": float("nan")}),
    pb.GenerateRequest(prompt="a", sampling={"stop": ["x"] * 1000}),
    pb.GenerateRequest(prompt="a" * 3 * 2**20),
    pb.GenerateRequest(prompt="a b " * 2000),
    pb.GenerateRequest(token_ids={"ids": [2**30]}),
]


def make_cases(draw, count):
    """Requests that share prefixes, each with a seed."""
    stems = [draw.choices(range(10, 250), k=length) for length in (4, 40, 140)]
    return [
        pb.GenerateRequest(
            token_ids={"ids": draw.choice(stems) + draw.choices(range(10, 250), k=draw.randint(1, 20))},
            sampling={
                "max_new_tokens": draw.randint(8, 48),
                "temperature": draw.choice([0, 0.8]),
                "seed": seed,
            },
            output={"top_logprobs": 20},
        )
        for seed in range(count)
    ]


def changed(request, **fields):
    copy = pb.GenerateRequest(**fields)
    copy.MergeFrom(request)
    return copy


def scored_tokens(message):
    return [(entry.token_id, entry.logprob) for entry in message.logprobs]


class Callers:
    def __init__(self, channel, narrow_channel, cases, answers, pace):
        """`answers[case][adapter]` are from the idle server. `pace` is about a reply's seconds under load."""
        self._stub, self._narrow_stub = InferenceServiceStub(channel), InferenceServiceStub(narrow_channel)
        self._cases, self._answers, self._pace = cases, answers, pace
        self.outcomes = Counter()
        self.faults = []

    async def keep_calling(self, seed, going):
        draw = random.Random(seed)
        while going():
            (kind,) = draw.choices(list(KINDS), KINDS.values())
            status = await self._call(kind, draw)
            self.outcomes[kind, status] += 1
            if status == "RESOURCE_EXHAUSTED":
                await asyncio.sleep(draw.uniform(0, 0.1 * self._pace))

    async def _call(self, kind, draw):
        case, adapter = draw.randrange(len(self._cases)), draw.choice(["", *SOURCES, SWAPPED])
        request = changed(self._cases[case], adapter=adapter, cache_salt=draw.choice("ab"))
        allowed = {"RESOURCE_EXHAUSTED", "INVALID_ARGUMENT" if kind == "invalid" else "OK"}
        allowed |= {"NOT_FOUND"} if adapter == SWAPPED and kind != "invalid" else set()
        allowed |= {"cancel": {"CANCELLED"}, "deadline": {"DEADLINE_EXCEEDED"}}.get(kind, set())

        tokens, moment = [], draw.uniform(0, self._pace)
        if kind == "unary":
            call = self._stub.Generate(request, timeout=PATIENCE)
        else:
            stub = self._narrow_stub if kind == "stall" else self._stub
            request = draw.choice(_INVALID) if kind == "invalid" else request
            call = stub.GenerateStream(request, timeout=moment if kind == "deadline" else PATIENCE)
        if kind == "cancel":
            asyncio.get_running_loop().call_later(moment, call.cancel)
        try:
            if kind == "unary":
                tokens = scored_tokens(await call)
            else:
                async for message in call:
                    if kind == "stall" and not tokens:
                        await asyncio.sleep(self._pace + moment)
                    tokens += scored_tokens(message)
        except grpc.RpcError:
            pass
        except asyncio.CancelledError:
            if not call.cancelled():
                raise

        status = (await call.code()).name
        rights = [self._answers[case][name] for name in (SOURCES if adapter == SWAPPED else [adapter])]
        if status not in allowed:
            self.faults.append(f"{kind} ended with {status}: {await call.details()}")
        elif status == "RESOURCE_EXHAUSTED" and "the server is full" not in await call.details():
            self.faults.append(f"{kind} was refused for another reason: {await call.details()}")
        elif not any(tokens == (right if status == "OK" else right[: len(tokens)]) for right in rights):
            self.faults.append(f"{kind} got a wrong answer for case {case} on adapter {adapter!r}")
        return status
