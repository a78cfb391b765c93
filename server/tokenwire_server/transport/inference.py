"""tokenwire.v1.InferenceService over the service."""

import asyncio
from contextlib import aclosing

from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_server.service import Service
from tokenwire_server.transport import messages
from tokenwire_server.transport.status import Context, new_request_id, reporting_errors

# Converting more takes long enough to delay a health probe.
_LOGPROBS_ON_THE_LOOP = 256


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        request_id = request.request_id or new_request_id()
        async with reporting_errors(context, request_id):
            reply = await self._service.generate(messages.read_request(request, request_id))
            if len(reply.logprobs) + len(reply.prompt_logprobs) > _LOGPROBS_ON_THE_LOOP:
                return await asyncio.to_thread(messages.write_chunk, pb.GenerateResponse, reply)
            return messages.write_chunk(pb.GenerateResponse, reply)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        # Not a generator: gRPC leaves an abandoned one to the garbage collector, and the work would go on.
        request_id = request.request_id or new_request_id()
        async with (
            reporting_errors(context, request_id),
            aclosing(self._service.stream(messages.read_request(request, request_id))) as chunks,
        ):
            async for chunk in chunks:
                await context.write(messages.write_chunk(pb.GenerateStreamResponse, chunk))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with reporting_errors(context, new_request_id()):
            messages.refuse_unknown_fields(request)
            tokenized = await self._service.tokenize(messages.read_input(request), request.adapter)
            return messages.write_tokenized(tokenized)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with reporting_errors(context, new_request_id()):
            messages.refuse_unknown_fields(request)
            return messages.write_info(self._service.info(), self._service.catalog().names())
