"""tokenwire.v1.InferenceService over the service."""

import uuid
from contextlib import aclosing

from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_server.service import Service
from tokenwire_server.transport import messages
from tokenwire_server.transport.status import Context, reporting_errors


def _new_id() -> str:
    return uuid.uuid4().hex


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        request_id = request.request_id or _new_id()
        async with reporting_errors(context, request_id):
            reply = await self._service.generate(messages.read_request(request, request_id))
            return messages.write_chunk(pb.GenerateResponse, reply)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        # Not a generator: gRPC leaves an abandoned one to the garbage collector, and the work would go on.
        request_id = request.request_id or _new_id()
        async with (
            reporting_errors(context, request_id),
            aclosing(self._service.stream(messages.read_request(request, request_id))) as chunks,
        ):
            async for chunk in chunks:
                await context.write(messages.write_chunk(pb.GenerateStreamResponse, chunk))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with reporting_errors(context, _new_id()):
            messages.refuse_unknown_fields(request)
            return messages.write_tokenized(await self._service.tokenize(messages.read_input(request)))

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with reporting_errors(context, _new_id()):
            messages.refuse_unknown_fields(request)
            return messages.write_info(self._service.info())
