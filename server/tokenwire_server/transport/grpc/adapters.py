"""The servicer of tokenwire.v1.AdapterService."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict

from google.protobuf.message import Message

from tokenwire.v1 import adapters_pb2 as pb
from tokenwire.v1 import adapters_pb2_grpc
from tokenwire_server.api.errors import InvalidRequestError, LoadError
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.catalog import Catalog
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.calls import Calls
from tokenwire_server.transport.grpc.messages import refuse_unknown_fields
from tokenwire_server.transport.grpc.status import Context, open_call


class AdapterServicer(adapters_pb2_grpc.AdapterServiceServicer):
    def __init__(self, service: Service, calls: Calls, config: Config) -> None:
        self._service = service
        self._calls = calls
        self._config = config
        # One change at a time, in order, and on no thread that requests need.
        self._changes = ThreadPoolExecutor(1, thread_name_prefix="adapters")

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        async with self._authorized(request, context) as catalog:
            loading = self._changes.submit(
                lambda: catalog.load(request.name, catalog.allowed_source(request.source))
            )
            try:
                return pb.LoadAdapterResponse(adapter=asdict(await asyncio.wrap_future(loading)))
            except LoadError as error:
                raise InvalidRequestError("source", str(error)) from None

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: Context
    ) -> pb.UnloadAdapterResponse:
        async with self._authorized(request, context) as catalog:
            await asyncio.wrap_future(self._changes.submit(catalog.unload, request.name))
            return pb.UnloadAdapterResponse()

    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, context: Context
    ) -> pb.ListAdaptersResponse:
        async with self._authorized(request, context) as catalog:
            return pb.ListAdaptersResponse(
                adapters=map(asdict, catalog.adapters()),
                max_adapters=self._config.max_adapters,
                max_adapter_bytes=self._config.max_adapter_bytes,
            )

    @asynccontextmanager
    async def _authorized(self, request: Message, context: Context) -> AsyncIterator[Catalog]:
        method = type(request).__name__.removesuffix("Request")
        async with open_call(self._calls, context, method, admin=True):
            refuse_unknown_fields(request)
            yield self._service.catalog()
