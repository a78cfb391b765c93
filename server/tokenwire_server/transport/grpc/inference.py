"""The servicer of tokenwire.v1.InferenceService."""

from contextlib import aclosing
from functools import partial

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.api.request import RawRequest
from tokenwire_server.serving.memory.estimates import chunk_bytes, numbers_bytes, tokenized_bytes
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.grpc import messages, prefill_messages
from tokenwire_server.transport.grpc.grpc_call import GrpcCall


class InferenceServicer:
    def __init__(self, service: Service, port_limits: pb.Limits) -> None:
        self._service = service
        self._port_limits = port_limits

    async def Generate(self, call: GrpcCall) -> None:
        raw, with_prompt = await _read_request(call)
        reply = await self._service.generate(raw, call.record)
        await call.write(
            partial(messages.write_chunk, pb.GenerateResponse, reply, with_prompt), chunk_bytes(reply)
        )

    async def GenerateStream(self, call: GrpcCall) -> None:
        raw, with_prompt = await _read_request(call)
        async with aclosing(self._service.stream(raw, call.record)) as chunks:
            async for chunk in chunks:
                build = partial(messages.write_chunk, pb.GenerateStreamResponse, chunk, with_prompt)
                await call.write(build, chunk_bytes(chunk))

    async def Score(self, call: GrpcCall) -> None:
        request = await call.read(pb.ScoreRequest, partial(prefill_messages.read_score, call))
        results = await self._service.score(request, call.record)
        size = numbers_bytes(sum(len(each.token_ids) for each in results.items))
        await call.write(partial(prefill_messages.write_scores, results), size)

    async def Classify(self, call: GrpcCall) -> None:
        request = await call.read(pb.ClassifyRequest, partial(prefill_messages.read_classify, call))
        results = await self._service.pool("classify", request, call.record)
        size = numbers_bytes(sum(len(each.values) for each in results.items))
        await call.write(partial(prefill_messages.write_classifications, results), size)

    async def Embed(self, call: GrpcCall) -> None:
        request = await call.read(pb.EmbedRequest, partial(prefill_messages.read_embed, call))
        results = await self._service.pool("embed", request, call.record)
        size = numbers_bytes(sum(len(each.values) for each in results.items))
        await call.write(partial(prefill_messages.write_embeddings, results), size)

    async def Tokenize(self, call: GrpcCall) -> None:
        source, adapter, *options = await call.read(pb.TokenizeRequest, messages.read_tokenize)
        tokenized = await self._service.tokenize(source, adapter, call.record, *options)
        await call.write(partial(messages.write_tokenized, tokenized), tokenized_bytes(tokenized))

    async def GetModelInfo(self, call: GrpcCall) -> None:
        await call.read(pb.GetModelInfoRequest, lambda _: None)
        response = messages.write_info(self._service.info(), self._service.models())
        response.limits.MergeFrom(self._port_limits)
        await call.write(lambda: response)


async def _read_request(call: GrpcCall) -> tuple[RawRequest, bool]:
    """The request, and whether its reply is to have the prompt's ids."""
    return await call.read(
        pb.GenerateRequest, lambda m: (messages.read_request(call, m), m.return_prompt_token_ids)
    )
