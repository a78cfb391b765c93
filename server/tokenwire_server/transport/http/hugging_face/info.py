"""The handler of TGI's `GET /info`: the model, and the limits that its callers size their requests by."""

from tokenwire_server.api.limits import MAX_STOPS
from tokenwire_server.api.reply import VERSION
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.http_call import HttpCall

_POOLING_TAGS = {"classify": "text-classification", "embed": "feature-extraction"}


async def describe_endpoint(service: Service, call: HttpCall, _: Record) -> None:
    info = service.info()
    execution = info.execution
    generating = "text2text-generation" if info.encoder_decoder else "text-generation"
    tag = _POOLING_TAGS.get(info.task, generating)
    await call.reply(
        {
            "model_id": info.model,
            "model_dtype": execution.dtype,
            "model_device_type": execution.device,
            "model_pipeline_tag": "token-classification"
            if info.pooling and info.pooling.classifies_tokens
            else tag,
            "max_concurrent_requests": execution.max_running + info.max_queued,
            "max_best_of": 1,
            "max_stop_sequences": MAX_STOPS,
            # An encoder's context is its own, and a decoder's must have room for a new token.
            "max_input_tokens": execution.context_tokens - (0 if info.encoder_decoder or info.pooling else 1),
            "max_total_tokens": execution.context_tokens * (2 if info.encoder_decoder else 1),
            "router": "tokenwire",
            "version": VERSION,
        }
    )
