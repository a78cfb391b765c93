"""--rollouts: the routes of vLLM that TRL's AsyncGRPOTrainer calls to train a LoRA."""

from tokenwire_server.api.errors import ForbiddenError, InvalidRequestError
from tokenwire_server.api.limits import MAX_INT32
from tokenwire_server.api.reply import VERSION
from tokenwire_server.config.rollouts import is_in_rollouts
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.base import Body
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.http_call import HttpCall
from tokenwire_server.transport.http.route import Route

_FIELD_NAMES = FieldNames({"name": "lora_name", "adapter": "lora_name", "source": "lora_path"})


class _UnloadBody(Body):
    lora_name: str


class _LoadBody(_UnloadBody):
    lora_path: str
    load_inplace: bool = False


class RolloutsApi:
    """No key guards these routes, so they load, replace and unload only the adapters in the folder."""

    def __init__(self, service: Service, config: Config) -> None:
        self._service, self._config = service, config

    def routes(self) -> list[Route]:
        return [
            Route("GET /version", "Give the server's version", self._version),
            Route(
                "GET /server_info", "Give the settings", self._server_info, query={"config_format": "json"}
            ),
            Route(
                "POST /pause", "Pause the engine", self._pause, query={"mode": "keep", "clear_cache": "false"}
            ),
            Route("POST /resume", "Resume the engine", self._resume),
            Route("POST /v1/load_lora_adapter", "Load an adapter", self._load, [_LoadBody]),
            Route("POST /v1/unload_lora_adapter", "Unload an adapter", self._unload, [_UnloadBody]),
        ]

    async def _version(self, call: HttpCall, _: Record) -> None:
        await call.reply({"version": VERSION})

    async def _server_info(self, call: HttpCall, _: Record) -> None:
        info = self._service.info()
        model_config = {
            "model": info.model,
            "dtype": f"torch.{info.execution.dtype}",
            "max_model_len": info.execution.context_tokens,
            "logprobs_mode": "processed_logprobs"
            if info.default_output.processed_logprobs
            else "raw_logprobs",
            "return_sampling_mask": False,
        }
        # An adapter is bounded by its size, and not by its rank.
        places = self._config.max_adapters - len(self._config.adapter)
        vllm_config = {
            "model_config": model_config,
            "lora_config": {"max_lora_rank": MAX_INT32, "max_loras": places},
            "parallel_config": {"data_parallel_size": 1},
        }
        await call.reply({"vllm_config": vllm_config})

    async def _pause(self, call: HttpCall, _: Record) -> None:
        self._service.set_paused(True)
        await call.reply({"status": "paused"})

    async def _resume(self, call: HttpCall, _: Record) -> None:
        self._service.set_paused(False)
        await call.reply({"status": "resumed"})

    async def _load(self, call: HttpCall, record: Record) -> None:
        body = await call.body(_LoadBody.read)
        name = body.lora_name
        if name in (self._config.model, *self._config.model_name):
            raise InvalidRequestError("lora_name", "is a name of the served model")
        with _FIELD_NAMES.in_errors():
            if name in self._service.models().named:
                self._check_is_a_rollout(name)
                if not body.load_inplace:
                    raise InvalidRequestError("name", "is already loaded; unload it, or set load_inplace")
            adapter = await self._service.load_adapter(name, body.lora_path, record, is_rollout=True)
        await call.reply({"lora_name": name, "version": adapter.version})

    async def _unload(self, call: HttpCall, record: Record) -> None:
        name = (await call.body(_UnloadBody.read)).lora_name
        with _FIELD_NAMES.in_errors():
            self._check_is_a_rollout(name)
            await self._service.unload_adapter(name, record)
        await call.reply({"lora_name": name})

    def _check_is_a_rollout(self, name: str) -> None:
        adapter = self._service.models().find_named(name).adapter
        if not (adapter and is_in_rollouts(adapter.source, self._config.rollouts)):
            raise ForbiddenError(f"the adapter {name!r} is not from the folder of --rollouts")
