"""Fits a private server to the CPUs and cards that Ray has given its actor."""

import math
import os
from collections.abc import Mapping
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
