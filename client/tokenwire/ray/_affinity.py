"""The session of a call, by which Ray's consistent hashing sends it to the replica that has its prefix."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from tokenwire.v1 import inference_pb2 as pb

SESSION_HEADER = "x-session-id"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()


def _session(adapter: object, messages: Sequence[Any], roles: Sequence[Any], user: object) -> str:
    """Every turn of a chat starts with the same messages. Empty lets any replica take the call."""
    if user in roles:
        return _digest(adapter, messages[: roles.index(user) + 1])
    return _digest(adapter) if adapter else ""


def grpc_session(request: Any) -> str:
    messages = request.chat.messages if hasattr(request, "chat") else []
    roles = [message.role for message in messages]
    return _session(getattr(request, "adapter", ""), messages, roles, pb.ROLE_USER)


def http_session(body: bytes, adapters: Sequence[str]) -> str:
    try:
        fields = json.loads(body)
        messages = fields.get("messages") or fields.get("input")
        messages = messages if isinstance(messages, list) else []
        roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
        model = str(fields.get("model", ""))
        return _session(
            model if model.partition("/checkpoint-")[0] in adapters else "", messages, roles, "user"
        )
    except (ValueError, AttributeError, RecursionError):  # the server says what is wrong with it
        return ""
