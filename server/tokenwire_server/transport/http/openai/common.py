"""The fields that OpenAI's request bodies have in common."""

import hashlib
from dataclasses import replace
from typing import ClassVar

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.limits import write_json
from tokenwire_server.api.request import SAMPLING_TYPES
from tokenwire_server.transport.http.body.base import ANY, Body, Json, Neutral, with_sampling
from tokenwire_server.transport.http.body.constraints import StructuredOutputs
from tokenwire_server.transport.http.openai.messages import CACHE_HINTS

# This API takes every other sampling parameter under its own name. Some are extensions, as in vLLM.
_RENAMED = ("max_new_tokens", "min_new_tokens")
_ABSENT = ("no_repeat_ngram_size", "num_beams", "length_penalty", "early_stopping")
SAMPLING_NAMES = [name for name in SAMPLING_TYPES if name not in _RENAMED + _ABSENT]
# What OpenAI's platform keeps, bills or speeds up. None of it reaches the model.
_PLATFORM = (
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_retention",
    "prompt_cache_options",
)
SAMPLING_FIELD_NAMES = {"sampling.min_new_tokens": "min_tokens", "sampling.": "", "output.": ""}
TEMPLATE_FIELD_NAMES = {"chat.template_kwargs_json": "chat_template_kwargs"}


def salt_of(*labels: str) -> str:
    """The prefix cache's salt. Callers share prefixes only if all of their labels match."""
    return hashlib.sha256(write_json(labels).encode()).hexdigest() if any(labels) else ""


@with_sampling(SAMPLING_NAMES)
class GenerationBody(Body):
    neutral: ClassVar[Neutral] = {**CACHE_HINTS, **dict.fromkeys(_PLATFORM, ANY)}
    model: str = ""
    stream: bool = False
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    user: str = ""
    # Extensions to OpenAI's API.
    cache_salt: str = ""
    min_tokens: int | None = None
    structured_outputs: StructuredOutputs | None = None

    def sampling(self, limit: str) -> Json:
        """The sampling parameters that are set. `limit` names the field that holds max_new_tokens."""
        return self.set_values(*SAMPLING_NAMES, max_new_tokens=limit, min_new_tokens="min_tokens")

    def api_defaults(self, count: int = 1) -> Json:
        """OpenAI's API has no top-k, and several replies to one prompt are meant to differ."""
        return {"top_k": 0, "temperature": 1.0} if count > 1 else {"top_k": 0}

    def salt(self) -> str:
        return salt_of(self.prompt_cache_key, self.safety_identifier, self.user, self.cache_salt)


class TemplateFields(Body):
    """vLLM's extensions that steer the chat template."""

    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None

    def with_template_fields(self, chat: Chat) -> Chat:
        return replace(
            chat,
            template_kwargs_json=write_json(self.chat_template_kwargs) if self.chat_template_kwargs else "",
            continue_final_message=self.continue_final_message,
        )
