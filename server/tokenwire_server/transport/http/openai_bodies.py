"""OpenAI's request bodies, and what they ask of the service."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenwire_server.conversation import Chat, Message, Tool, ToolCall, ToolMode
from tokenwire_server.errors import InvalidRequestError
from tokenwire_server.limits import MAX_MESSAGES, MAX_TOOLS, write_json
from tokenwire_server.request import Input, Options, TokenIds
from tokenwire_server.transport.http.bodies import Body, Items, ResponseFormat, Seed, Texts
from tokenwire_server.transport.http.replies import MAX_REPLIES, Ask

# The service's names for fields, where a body has another.
FIELD_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "chat": "messages",
    "token_ids": "prompt",
    "json_schema": "response_format",
    "regex": "response_format",
    "prompt_logprobs": "echo",
}


class _StreamOptions(Body):
    neutral: ClassVar[Mapping[str, list[Any]]] = {"include_obfuscation": [False]}
    include_usage: bool = False


class CommonBody(Body):
    model: str = ""
    n: int = Field(1, ge=1, le=MAX_REPLIES)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: ResponseFormat | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Seed | None = None
    stop: Texts | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] | None = Field(
        None, fail_fast=True
    )
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    user: str = ""
    # Not OpenAI's own, and named as other servers name them.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[int] | None = None

    def _ask(self, inputs: list[Input], output: dict[str, Any], **sampling: Any) -> Ask:
        sampling |= self.given(
            *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
            *("presence_penalty", "frequency_penalty", "repetition_penalty"),
            max_new_tokens="max_tokens",
            min_new_tokens="min_tokens",
        )
        if self.logit_bias:
            sampling["logit_bias"] = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        constraint = self.response_format.constraint() if self.response_format else None
        salt = self.prompt_cache_key or self.safety_identifier or self.user
        return Ask(inputs, Options(sampling, output), self.model, constraint, salt, self.n)


class CompletionBody(CommonBody):
    neutral: ClassVar[Mapping[str, list[Any]]] = {"best_of": [1], "suffix": [""]}
    prompt: Any
    echo: bool | None = None
    logprobs: int | None = None

    def ask(self) -> Ask:
        output = self.given(echo_prompt="echo", top_logprobs="logprobs")
        if self.echo and self.logprobs is not None:
            output["prompt_logprobs"] = True
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self._ask([_prompt(entry) for entry in (self.prompt if several else [self.prompt])], output)


def _prompt(value: object) -> Input:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(type(item) is int for item in value):
        return TokenIds(value)
    raise InvalidRequestError("prompt", "must be text, a list of token ids, or a list of either")


class _TextPart(Body):
    type: Literal["text"]
    text: str


class _CalledFunction(Body):
    name: str
    arguments: Any = ""  # text from OpenAI's clients, and an object from Hugging Face's
    parsed_arguments: Any = None  # the same again, as OpenAI's client hands a call back


class _Call(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction
    index: int = 0  # its place in a stream, which its place in the list repeats

    def as_call(self) -> ToolCall:
        arguments = self.function.arguments
        return ToolCall(
            self.id, self.function.name, arguments if isinstance(arguments, str) else write_json(arguments)
        )


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class MessageBody(Body):
    neutral: ClassVar[Mapping[str, list[Any]]] = {"annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[_TextPart], BeforeValidator(_as_parts)] | None = None
    tool_calls: Items[_Call] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str = ""
    name: str = ""  # of a result's tool, which its call has too
    parsed: Any = None  # the content again, as OpenAI's client hands a reply back

    def as_message(self, index: int) -> Message:
        if self.name and self.role != "tool":
            raise InvalidRequestError(f"messages[{index}].name", "is not supported")
        if self.content is None and not self.tool_calls:
            raise InvalidRequestError(f"messages[{index}].content", "is required")
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content or ()),
            [call.as_call() for call in self.tool_calls],
            self.tool_call_id,
        )


class _Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(Body):
    type: Literal["function"] = "function"
    function: _Function

    def as_tool(self) -> Tool:
        function = self.function
        schema = "" if function.parameters is None else write_json(function.parameters)
        return Tool(function.name, function.description, schema, function.strict)


def _as_tool_choice(value: object) -> ToolMode | str:
    match value:
        case "auto" | "none" | "required":
            return ToolMode[str(value).upper()]
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError('must be "auto", "none", "required" or {"type": "function", "function": {"name": NAME}}')


class ChatBody(CommonBody):
    neutral: ClassVar[Mapping[str, list[Any]]] = {
        "store": [False],
        "metadata": [{}],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["auto", "none"],
    }
    messages: Items[MessageBody] = Field(max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolMode | str, BeforeValidator(_as_tool_choice)] = ToolMode.AUTO
    parallel_tool_calls: bool = True

    def ask(self) -> Ask:
        if len(set(self.given("max_tokens", "max_completion_tokens").values())) > 1:
            raise InvalidRequestError("max_tokens", "differs from max_completion_tokens")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        chat = Chat(
            [message.as_message(index) for index, message in enumerate(self.messages)],
            [tool.as_tool() for tool in self.tools],
            self.tool_choice,
            self.parallel_tool_calls,
        )
        output = {"top_logprobs": self.top_logprobs} if self.logprobs else {}
        return self._ask([chat], output, **self.given(max_new_tokens="max_completion_tokens"))
