"""The servicer of tokenwire.v1.InferenceService."""

import asyncio
from contextlib import aclosing

from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.grpc import messages
from tokenwire_server.transport.grpc.status import Context, open_call

# Converting more takes long enough to delay a health probe.
_LOGPROBS_ON_THE_LOOP = 256


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, service: Service, calls: Calls) -> None:
        self._service = service
        self._calls = calls

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with open_call(self._calls, context, "Generate", request.request_id) as record:
            raw = messages.read_request(request, record, context.time_remaining())
            reply = await self._service.generate(raw, record)
            if len(reply.logprobs) + len(reply.prompt_logprobs) > _LOGPROBS_ON_THE_LOOP:
                return await asyncio.to_thread(messages.write_chunk, pb.GenerateResponse, reply)
            return messages.write_chunk(pb.GenerateResponse, reply)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        # Not a generator: gRPC leaves an abandoned one to the garbage collector, and the work would go on.
        async with open_call(self._calls, context, "GenerateStream", request.request_id) as record:
            raw = messages.read_request(request, record, context.time_remaining())
            async with aclosing(self._service.stream(raw, record)) as chunks:
                async for chunk in chunks:
                    await context.write(messages.write_chunk(pb.GenerateStreamResponse, chunk))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with open_call(self._calls, context, "Tokenize") as record:
            messages.refuse_unknown_fields(request)
            tokenized = await self._service.tokenize(messages.read_input(request), request.adapter, record)
            return messages.write_tokenized(tokenized)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with open_call(self._calls, context, "GetModelInfo"):
            messages.refuse_unknown_fields(request)
            return messages.write_info(self._service.info(), self._service.catalog().fingerprints())
