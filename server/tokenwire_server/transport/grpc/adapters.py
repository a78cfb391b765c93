"""The servicer of tokenwire.v1.AdapterService."""

from dataclasses import asdict

from tokenwire.v1 import adapters_pb2 as pb
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.service import Service
from tokenwire_server.transport.grpc.grpc_call import GrpcCall


class AdapterServicer:
    def __init__(self, service: Service, config: Config) -> None:
        self._service = service
        self._config = config

    async def LoadAdapter(self, call: GrpcCall) -> None:
        name, source = await call.read(pb.LoadAdapterRequest, lambda request: (request.name, request.source))
        adapter = await self._service.load_adapter(name, source, call.record)
        await call.write(lambda: pb.LoadAdapterResponse(adapter=asdict(adapter)))

    async def UnloadAdapter(self, call: GrpcCall) -> None:
        name = await call.read(pb.UnloadAdapterRequest, lambda request: request.name)
        await self._service.unload_adapter(name, call.record)
        await call.write(pb.UnloadAdapterResponse)

    async def ReloadModel(self, call: GrpcCall) -> None:
        source = await call.read(pb.ReloadModelRequest, lambda request: request.source)
        info, models, changes = await self._service.reload(source, call.record)
        response = pb.ReloadModelResponse(
            model=info.model, fingerprint=info.fingerprint, changed=changes, adapters=models.names()
        )
        await call.write(lambda: response)

    async def SetPaused(self, call: GrpcCall) -> None:
        self._service.set_paused(await call.read(pb.SetPausedRequest, lambda request: request.paused))
        await call.write(pb.SetPausedResponse)

    async def ListAdapters(self, call: GrpcCall) -> None:
        await call.read(pb.ListAdaptersRequest, lambda _: None)
        named = sorted(self._service.models().named.items())
        response = pb.ListAdaptersResponse(
            adapters=[asdict(card.adapter) for _, card in named if card.adapter],
            max_adapters=self._config.max_adapters,
            max_adapter_bytes=self._config.max_adapter_bytes,
        )
        await call.write(lambda: response)
