"""A private server in a Ray actor: it has the actor's CPUs and cards, and they end together."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray

import tokenwire

Source = str | os.PathLike[str]


def serve_in_actor(model: Source, settings: Mapping[str, Any]) -> "tokenwire.PrivateClient":
    given = ray.get_runtime_context().get_assigned_resources()
    cards = math.ceil(given.get("GPU", 0))
    own: dict[str, Any] = {
        "threads": int(given.get("CPU", 0)) or None,
        "device": "cuda" if cards else "cpu",
        "tensor_parallel": cards if cards > 1 else None,
    }
    return tokenwire.serve(model, **{**own, **settings})


async def end_with_server(client: "tokenwire.AsyncClient") -> None:
    """Ray replaces a dead actor and sends its work elsewhere, but does neither for an exception."""
    with suppress(tokenwire.UnavailableError):
        if await client.health("liveness"):
            return
    os._exit(1)
