"""OpenAI's request bodies, and their translation into the service's terms."""

import hashlib
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from tokenwire_server.api.conversation import Chat, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import write_json
from tokenwire_server.api.request import Input, TokenIds
from tokenwire_server.transport.http.bodies import Body, Json, Neutral, TruncationName, with_sampling
from tokenwire_server.transport.http.openai.messages import Messages, ToolChoice, Tools, as_messages
from tokenwire_server.transport.http.parsed_body import MAX_REPLIES, ParsedBody
from tokenwire_server.transport.http.response_format import ResponseFormat

# The sampling parameters that this API takes under their own names. Some are extensions, as in vLLM.
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "ignore_eos",
)
_FIELD_NAMES = {
    "sampling.min_new_tokens": "min_tokens",
    "sampling.": "",
    "output.": "",
    "json_schema": "response_format",
    "regex": "response_format",
}
_CHAT_FIELD_NAMES = {"chat.": "", "chat": "messages"}
_COMPLETION_FIELD_NAMES = {
    "output.top_logprobs": "logprobs",
    "output.prompt_logprobs": "echo",
    "token_ids": "prompt",
    # --prompt-as-chat turns a prompt into a chat.
    "chat.messages": "prompt",
    "chat": "prompt",
}


class _StreamOptions(Body):
    neutral: ClassVar[Neutral] = {"include_obfuscation": [False]}
    include_usage: bool = False


@with_sampling(_SAMPLING)
class _CommonBody(Body):
    model: str = ""
    n: int = Field(1, ge=1, le=MAX_REPLIES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: ResponseFormat | None = None
    max_tokens: int | None = None
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    user: str = ""
    # Extensions to OpenAI's API.
    min_tokens: int | None = None
    truncation: TruncationName | None = None

    def _parsed(
        self, inputs: list[Input], output: Json, limit: str, field_names: Mapping[str, str]
    ) -> ParsedBody:
        """Translate the common fields. `limit` names the field that holds max_new_tokens."""
        return ParsedBody(
            inputs=inputs,
            sampling=self.set_values(*_SAMPLING, max_new_tokens=limit, min_new_tokens="min_tokens"),
            output=output,
            truncation=self.truncation,
            constraint=self.response_format.constraint() if self.response_format else None,
            field_names={"sampling.max_new_tokens": limit, **field_names, **_FIELD_NAMES},
            cache_salt=self._cache_salt(),
            count=self.n,
        )

    def _cache_salt(self) -> str:
        """The prefix cache's salt, from three labels. Callers share prefixes only if all three match."""
        labels = [self.prompt_cache_key, self.safety_identifier, self.user]
        return hashlib.sha256(write_json(labels).encode()).hexdigest() if any(labels) else ""


class CompletionBody(_CommonBody):
    neutral: ClassVar[Neutral] = {"best_of": [1], "suffix": [""]}
    prompt: Any
    echo: bool | None = None
    logprobs: int | None = None

    def parsed(self) -> ParsedBody:
        output = self.set_values(echo_prompt="echo", top_logprobs="logprobs")
        if self.echo and self.logprobs is not None:
            output["prompt_logprobs"] = True
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = [_as_input(entry) for entry in (self.prompt if several else [self.prompt])]
        return self._parsed(prompts, output, "max_tokens", _COMPLETION_FIELD_NAMES)


def _as_input(prompt: object) -> Input:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(type(item) is int for item in prompt):
        return TokenIds(prompt)
    raise InvalidRequestError("prompt", "must be text, a list of token ids, or a list of either")


class ChatBody(_CommonBody):
    neutral: ClassVar[Neutral] = {
        "store": [False],
        "metadata": [{}],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["auto", "none"],
    }
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Tools = Field([])
    tool_choice: ToolChoice = ToolMode.AUTO
    parallel_tool_calls: bool = True

    def parsed(self) -> ParsedBody:
        limits = self.set_values("max_completion_tokens", "max_tokens")
        if len(set(limits.values())) > 1:
            raise InvalidRequestError("max_tokens", "differs from max_completion_tokens")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        tools = [tool.as_tool() for tool in self.tools]
        chat = Chat(as_messages("messages", self.messages), tools, self.tool_choice, self.parallel_tool_calls)
        # A chat reply never echoes the prompt, and this body has no field to turn off such a default.
        output: Json = {"echo_prompt": False}
        if self.logprobs:
            output["top_logprobs"] = self.top_logprobs
        return self._parsed([chat], output, next(iter(limits), "max_tokens"), _CHAT_FIELD_NAMES)
