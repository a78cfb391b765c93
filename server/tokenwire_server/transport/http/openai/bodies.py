"""The bodies of OpenAI's completions and chat completions, and their translation into the service's terms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from tokenwire_server.api.conversation import Chat, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.request import Input, TokenIds
from tokenwire_server.transport.http.body.base import ANY, Body, Json, Neutral, TruncationName, described_as
from tokenwire_server.transport.http.body.constraints import ResponseFormat, one_constraint
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.body.parsed import MAX_REPLIES, ParsedBody
from tokenwire_server.transport.http.openai.common import (
    SAMPLING_FIELD_NAMES,
    TEMPLATE_FIELD_NAMES,
    GenerationBody,
    TemplateFields,
)
from tokenwire_server.transport.http.openai.messages import Messages, ToolChoice, Tools, as_messages

CHAT_FIELD_NAMES = {
    **TEMPLATE_FIELD_NAMES,
    "chat.thinking": "reasoning_effort",
    "chat.": "",
    "chat": "messages",
}
_COMPLETION_FIELD_NAMES = {
    "output.top_logprobs": "logprobs",
    "output.prompt_logprobs": "echo",
    "token_ids": "prompt",
    # --prompt-as-chat turns a prompt into a chat.
    "chat.messages": "prompt",
    "chat": "prompt",
}


class _StreamOptions(Body):
    neutral: ClassVar[Neutral] = {"include_obfuscation": ANY}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1, le=MAX_REPLIES)
    stream_options: _StreamOptions = _StreamOptions()
    response_format: ResponseFormat | None = None
    max_tokens: int | None = None
    # Extensions to OpenAI's API.
    truncation: TruncationName | None = None
    separate_reasoning: bool | None = None
    processed_logprobs: bool | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def _parsed(
        self, inputs: list[Input], output: Json, limit: str, field_names: Mapping[str, str]
    ) -> ParsedBody:
        """Translate the common fields. `limit` names the field that holds max_new_tokens."""
        own = self.response_format.constraint() if self.response_format else None
        constraint, constraint_names = one_constraint(own, "response_format", self.structured_outputs)
        return ParsedBody(
            inputs=inputs,
            sampling=self.sampling(limit),
            output=output | self.set_values("separate_reasoning", "processed_logprobs"),
            truncation=self.truncation,
            constraint=constraint,
            field_names=FieldNames(
                {"sampling.max_new_tokens": limit, **field_names, **constraint_names, **SAMPLING_FIELD_NAMES}
            ),
            cache_salt=self.salt(),
            count=self.n,
            api_defaults=self.api_defaults(self.n),
        )


class CompletionBody(_ChoicesBody):
    neutral: ClassVar[Neutral] = {**GenerationBody.neutral, "best_of": [1], "suffix": [""]}
    prompt: Annotated[Any, described_as(str | list[int] | list[str | list[int]])]
    echo: bool | None = None
    logprobs: int | None = None

    def parsed(self) -> ParsedBody:
        output = self.set_values(echo_prompt="echo", top_logprobs="logprobs")
        if self.echo and self.logprobs is not None:
            output["prompt_logprobs"] = True
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = [_as_input(entry) for entry in (self.prompt if several else [self.prompt])]
        parsed = self._parsed(prompts, output, "max_tokens", _COMPLETION_FIELD_NAMES)
        return replace(parsed, prompt_only=bool(self.echo) and self.max_tokens == 0)


def _as_input(prompt: object) -> Input:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(type(item) is int for item in prompt):
        return TokenIds(prompt)
    raise InvalidRequestError("prompt", "must be text, a list of token ids, or a list of either")


class ChatFields(TemplateFields):
    """The fields of a chat completion that make its prompt."""

    messages: Messages
    tools: Tools = Field([])
    tool_choice: ToolChoice = ToolMode.AUTO
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    add_generation_prompt: bool | None = None  # vLLM's callers turn it off beside continue_final_message

    def chat(self) -> Chat:
        if self.add_generation_prompt is bool(self.continue_final_message):
            raise InvalidRequestError(
                "add_generation_prompt", "must be the opposite of continue_final_message"
            )
        chat = Chat(
            as_messages("messages", self.messages),
            [tool.function.as_tool() for tool in self.tools],
            self.tool_choice,
            self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
        )
        return self.with_template_fields(chat)


class ChatBody(ChatFields, _ChoicesBody):
    neutral: ClassVar[Neutral] = {
        **GenerationBody.neutral,
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["auto", "none"],
    }
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def parsed(self) -> ParsedBody:
        limits = self.set_values("max_completion_tokens", "max_tokens")
        if len(set(limits.values())) > 1:
            raise InvalidRequestError("max_tokens", "differs from max_completion_tokens")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        # A chat reply never echoes the prompt, and this body has no field to turn off such a default.
        output: Json = {"echo_prompt": False}
        if self.logprobs:
            output["top_logprobs"] = self.top_logprobs
        return self._parsed([self.chat()], output, next(iter(limits), "max_tokens"), CHAT_FIELD_NAMES)
