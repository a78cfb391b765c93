"""The defaults that --rollouts changes, so that TRL's asynchronous trainer works with its own."""

from dataclasses import replace
from typing import Any

from tokenwire_server.api.request import Options

_DEFAULTS = {
    # The rollout worker sizes its load by vLLM's gauges.
    "vllm_metrics": True,
    # It keeps 512 rollouts open, each with 9 logprobs a token, and a single 429 ends its run.
    "max_queued": 4096,
    "max_buffer_bytes": 2**33,
}


def with_rollout_defaults(chosen: dict[str, Any]) -> dict[str, Any]:
    """The settings, on top of those defaults."""
    table = chosen.get("defaults", Options())
    output = {"processed_logprobs": True, **table.output}
    return {**_DEFAULTS, **chosen, "defaults": replace(table, output=output)}
