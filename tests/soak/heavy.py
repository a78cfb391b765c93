"""The heavy caller, as a process of its own. It keeps a full batch, or does all that is costly.

At a line on stdin it prints how its calls have ended so far, as JSON. It stops when stdin closes.
"""

import asyncio
import json
import random
import sys
from collections import Counter
from contextlib import suppress
from itertools import count

import grpc

from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub

KEY = "heavy-key"
_AMBIGUOUS = 'start: s "!"\ns: s s | /[a-z ]/'
_PAUSE_SECONDS = 1  # as RetryInfo asks


class Heavy:
    def __init__(self, channel, http_address):
        self._channel, self._stub = channel, InferenceServiceStub(channel)
        self._host, _, self._port = http_address.rpartition(":")
        self._draw, self._numbers = random.Random(0), count()
        self._signed = {"metadata": [("authorization", f"Bearer {KEY}")]}
        # One chat of 8 million empty messages, as bytes.
        self._empty_messages = b"\x12\x80\xc8\xd0\x07" + b"\x0a\x00" * 8_000_000
        self.outcomes = Counter()

    def plain(self, places):
        """Each kind of call, with how many do it at once and the seconds between one's calls."""
        return {"plain": (places, 0, lambda: self._generate(128))}

    def costly(self):
        integers = '{"prompt": [' + ",".join(["9" * 4000] * 3000) + "]}"
        scored = {"n": 16, "echo": True, "logprobs": 20, "max_tokens": 4}
        return {
            "long prompt": (2, 0, lambda: self._generate(1536)),
            "scored prompt": (2, 0, lambda: self._generate(512, output={"prompt_logprobs": True})),
            "ambiguous grammar": (8, 0, lambda: self._generate(8, 200, lark_grammar=_AMBIGUOUS)),
            "slow regex": (4, 0, self._slow_regex),
            "tokenize": (20, 5, self._tokenize),
            "n of 128": (3, 0, lambda: self._post({"prompt": "Once", "n": 128, "max_tokens": 16})),
            "large reply": (1, 5, lambda: self._post({"prompt": self._ids(1000), **scored})),
            "long integers": (1, 5, lambda: self._post(integers)),
            "no key": (
                1,
                5,
                lambda: self._channel.unary_unary("/tokenwire.v1.InferenceService/Generate")(
                    self._empty_messages
                ),
            ),
            "3000 at once": (1, 30, self._burst),
            "silent socket": (1100, 0, lambda: self._hold(b"")),
            "unfinished upload": (80, 5, lambda: self._hold(self._head(2**24) + b" " * (2**24 - 1))),
        }

    async def repeat(self, kind, pause, call):
        await asyncio.sleep(self._draw.uniform(0, _PAUSE_SECONDS))
        while True:
            status = await self._outcome(call)
            self.outcomes[f"{kind}: {status}"] += 1
            await asyncio.sleep(max(pause, 0 if status in ("OK", "200") else _PAUSE_SECONDS))

    async def _outcome(self, call):
        try:
            result = await call()
        except grpc.RpcError as error:
            return error.code().name
        except OSError:
            return "closed"
        return result if isinstance(result, str) else "OK"

    def _ids(self, length):
        return self._draw.choices(range(10, 250), k=length)

    def _generate(self, prompt_tokens, new_tokens=64, timeout=None, **fields):
        is_free = not fields.keys() & {"regex", "lark_grammar"}
        sampling = {"max_new_tokens": new_tokens, "temperature": 0.7, "ignore_eos": is_free}
        request = pb.GenerateRequest(token_ids={"ids": self._ids(prompt_tokens)}, sampling=sampling, **fields)
        return self._stub.Generate(request, timeout=timeout, **self._signed)

    def _slow_regex(self):
        return self._generate(8, timeout=1, regex=f"(?i){next(self._numbers)}" + r"[\pL\S]" * 30_000)

    def _tokenize(self):
        return self._stub.Tokenize(pb.TokenizeRequest(prompt="a b " * 2**16), **self._signed)

    async def _burst(self):
        calls = (self._outcome(lambda: self._generate(4, 1)) for _ in range(3000))
        self.outcomes.update(f"one of 3000: {status}" for status in await asyncio.gather(*calls))

    def _head(self, length):
        lines = [
            "POST /v1/completions HTTP/1.1",
            "host: x",
            f"authorization: Bearer {KEY}",
            "connection: close",
        ]
        return "\r\n".join([*lines, f"content-length: {length}", "", ""]).encode()

    async def _post(self, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        return await self._hold(self._head(len(data)) + data)

    async def _hold(self, data):
        """Send this, and wait for the server to answer or hang up. Gives the status."""
        reader, writer = await asyncio.open_connection(self._host, self._port)
        try:
            with suppress(OSError):  # a refusal can come before the body's end
                for start in range(0, len(data), 2**18):
                    writer.write(data[start : start + 2**18])
                    await writer.drain()
            return (await reader.read())[9:12].decode() or "closed"
        finally:
            writer.transport.abort()


async def main(address, http_address, load, places):
    async with grpc.aio.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        heavy = Heavy(channel, http_address)
        kinds = heavy.plain(int(places)) if load == "plain" else heavy.costly()
        tasks = [
            asyncio.create_task(heavy.repeat(kind, pause, call))
            for kind, (callers, pause, call) in kinds.items()
            for _ in range(callers)
        ]
        await asyncio.to_thread(sys.stdin.readline)
        print(json.dumps(heavy.outcomes), flush=True)
        await asyncio.to_thread(sys.stdin.read)
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(end, asyncio.CancelledError) for end in ends), ends


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
