"""The client of tokenwire, a gRPC inference service for language models."""

import importlib
import typing

from tokenwire._errors import (
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    StartupError,
    TokenwireError,
    UnauthenticatedError,
    UnavailableError,
)
from tokenwire._options import ClassifyOptions, EmbedOptions, GenerateOptions, ManyOptions, ScoreOptions
from tokenwire._prefill_results import (
    CandidateScore,
    Classification,
    Classifications,
    Embedding,
    Embeddings,
    Entity,
    PrefillSummary,
    Scores,
)
from tokenwire._results import (
    Adapter,
    AdapterList,
    Chunk,
    FinishReason,
    Limits,
    ModelInfo,
    OutputOptions,
    ReloadedModel,
    Reply,
    SamplingParams,
    Summary,
    Timings,
    Tokenization,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
    TopLogprob,
    Usage,
)

__all__ = [
    "Adapter",
    "AdapterList",
    "AsyncClient",
    "AsyncStream",
    "CandidateScore",
    "Chunk",
    "Classification",
    "Classifications",
    "ClassifyOptions",
    "Client",
    "DeadlineExceededError",
    "EmbedOptions",
    "Embedding",
    "Embeddings",
    "Entity",
    "FinishReason",
    "GenerateOptions",
    "InternalError",
    "InvalidRequestError",
    "Limits",
    "ManyOptions",
    "ModelInfo",
    "NotFoundError",
    "OutputOptions",
    "OverloadedError",
    "PermissionDeniedError",
    "PrefillSummary",
    "PrivateClient",
    "ReloadedModel",
    "Reply",
    "SamplingParams",
    "ScoreOptions",
    "Scores",
    "StartupError",
    "Stream",
    "Summary",
    "Timings",
    "TokenLogprob",
    "Tokenization",
    "TokenwireError",
    "ToolCall",
    "ToolCallDelta",
    "TopLogprob",
    "UnauthenticatedError",
    "UnavailableError",
    "Usage",
    "serve",
]

if typing.TYPE_CHECKING:
    from tokenwire._async_client import AsyncClient
    from tokenwire._client import Client
    from tokenwire._private_server import PrivateClient, serve
    from tokenwire._streams import AsyncStream, Stream
else:
    # These names are imported lazily: grpc and protobuf are slow to load, and `--help` does not need them.
    _LAZY_MODULES = {
        "AsyncClient": "tokenwire._async_client",
        "AsyncStream": "tokenwire._streams",
        "Client": "tokenwire._client",
        "PrivateClient": "tokenwire._private_server",
        "Stream": "tokenwire._streams",
        "serve": "tokenwire._private_server",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
