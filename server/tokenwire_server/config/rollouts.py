"""--rollouts: its folder, and the defaults that let TRL's asynchronous trainer work with its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenwire_server.api.request import Options

_DEFAULTS = {
    # The rollout worker sizes its load by vLLM's gauges.
    "vllm_metrics": True,
    # It keeps 512 rollouts open, each with 9 logprobs a token, and a single 429 ends its run.
    "max_queued": 4096,
    "max_buffer_bytes": 2**33,
}


def is_in_rollouts(source: str, folder: str | None) -> bool:
    return folder is not None and Path(source).resolve().is_relative_to(Path(folder).expanduser().resolve())


def with_rollout_defaults(chosen: dict[str, Any]) -> dict[str, Any]:
    """The settings, on top of those defaults."""
    table = chosen.get("defaults", Options())
    output = {"processed_logprobs": True, **table.output}
    return {**_DEFAULTS, **chosen, "defaults": replace(table, output=output)}
