"""tokenwire.v1.AdapterService over the catalog."""

import asyncio
import hashlib
import hmac
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import asdict

from google.protobuf.message import Message

from tokenwire.v1 import adapters_pb2 as pb
from tokenwire.v1 import adapters_pb2_grpc
from tokenwire_server.catalog import Catalog
from tokenwire_server.config.settings import Config
from tokenwire_server.errors import InvalidRequestError, LoadError, UnauthenticatedError
from tokenwire_server.service import Service
from tokenwire_server.transport.messages import refuse_unknown_fields
from tokenwire_server.transport.status import Context, new_request_id, reporting_errors


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them tells nothing of a key's."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class AdapterServicer(adapters_pb2_grpc.AdapterServiceServicer):
    def __init__(self, service: Service, config: Config) -> None:
        self._service = service
        self._config = config
        self._keys = [_digest(key) for key in config.admin_key_file]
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
        async with reporting_errors(context, new_request_id()):
            header = next(
                (v for name, v in context.invocation_metadata() or () if name == "authorization"), ""
            )
            scheme, _, key = str(header).partition(" ")
            matches = [hmac.compare_digest(_digest(key.strip()), known) for known in self._keys]
            if scheme.lower() != "bearer" or not any(matches):
                raise UnauthenticatedError(
                    "this call needs an admin key, sent as 'authorization: Bearer KEY'"
                )
            refuse_unknown_fields(request)
            yield self._service.catalog()
