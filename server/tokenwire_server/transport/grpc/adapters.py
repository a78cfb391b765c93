"""The servicer of tokenwire.v1.AdapterService."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from tokenwire.v1 import adapters_pb2 as pb
from tokenwire_server.api.errors import InvalidRequestError, LoadError
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.grpc.grpc_call import GrpcCall


class AdapterServicer:
    def __init__(self, service: Service, config: Config) -> None:
        self._service = service
        self._config = config
        # One change at a time, in order, and on no thread that requests need.
        self._changes = ThreadPoolExecutor(1, thread_name_prefix="adapters")

    async def LoadAdapter(self, call: GrpcCall) -> None:
        name, source = await call.read(pb.LoadAdapterRequest, lambda request: (request.name, request.source))
        catalog = self._service.catalog()
        loading = self._changes.submit(lambda: catalog.load(name, catalog.allowed_source(source)))
        try:
            adapter = await asyncio.wrap_future(loading)
        except LoadError as error:
            raise InvalidRequestError("source", str(error)) from None
        await call.write(lambda: pb.LoadAdapterResponse(adapter=asdict(adapter)))

    async def UnloadAdapter(self, call: GrpcCall) -> None:
        name = await call.read(pb.UnloadAdapterRequest, lambda request: request.name)
        await asyncio.wrap_future(self._changes.submit(self._service.catalog().unload, name))
        await call.write(pb.UnloadAdapterResponse)

    async def ListAdapters(self, call: GrpcCall) -> None:
        await call.read(pb.ListAdaptersRequest, lambda _: None)
        response = pb.ListAdaptersResponse(
            adapters=map(asdict, self._service.catalog().adapters()),
            max_adapters=self._config.max_adapters,
            max_adapter_bytes=self._config.max_adapter_bytes,
        )
        await call.write(lambda: response)
