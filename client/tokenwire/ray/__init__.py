"""tokenwire on a Ray cluster: `Generator` for Ray Data, and `deployment` for Ray Serve."""

import os

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # Ray's usage reporter calls outside hosts

try:
    import ray as _  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("tokenwire.ray needs tokenwire's `ray` extra")
    raise

from tokenwire.ray._deployment import GRPC_SERVICERS, application, deployment
from tokenwire.ray._generator import Generator

__all__ = ["GRPC_SERVICERS", "Generator", "application", "deployment"]
