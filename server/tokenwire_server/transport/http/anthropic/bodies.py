"""The bodies of Anthropic's routes, and their translation into the service's terms."""

from typing import Annotated, ClassVar, Literal, NoReturn, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenwire_server.api.conversation import Chat, Tool, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_TOOLS, write_json
from tokenwire_server.transport.http.anthropic.blocks import Messages, System, as_messages
from tokenwire_server.transport.http.body.base import ANY, Body, Items, Json, Neutral, with_sampling
from tokenwire_server.transport.http.body.constraints import schema_constraint
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.body.parsed import ParsedBody
from tokenwire_server.transport.http.openai.common import (
    SAMPLING_FIELD_NAMES,
    SAMPLING_NAMES,
    TEMPLATE_FIELD_NAMES,
    salt_of,
)
from tokenwire_server.transport.http.openai.messages import CACHE_HINTS

# Anthropic has temperature, top_p and top_k. The others are the extensions of OpenAI's routes.
_SAMPLING = [name for name in SAMPLING_NAMES if name not in ("stop", "max_reasoning_tokens")]
_FIELD_NAMES = {
    "sampling.max_new_tokens": "max_tokens",
    "sampling.max_reasoning_tokens": "thinking.budget_tokens",
    "sampling.stop_token_ids": "stop_token_ids",
    "sampling.stop": "stop_sequences",
    **SAMPLING_FIELD_NAMES,
    **TEMPLATE_FIELD_NAMES,
    "json_schema": "output_config.format",
    "chat.reasoning_effort": "output_config.effort",
    "chat.continue_final_message": "messages",
    "chat.": "",
    "chat": "messages",
}
_TOOL_MODES = {"auto": ToolMode.AUTO, "any": ToolMode.REQUIRED, "none": ToolMode.NONE}
_SWITCHES = {"enabled": True, "adaptive": None, "disabled": False}
# Edits that remove nothing from the messages. Claude Code sends the first.
_KEEPING_ALL = [
    *({"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"})),
    {"edits": []},
    {},
]


class _Tool(Body):
    neutral: ClassVar[Neutral] = {
        **CACHE_HINTS,
        "allowed_callers": [["direct"]],
        "defer_loading": [False],
        "eager_input_streaming": ANY,
    }
    type: Literal["custom"] = "custom"  # first, so that one of Anthropic's own tools is refused for its type
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, write_json(self.input_schema), self.strict)


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("a name goes with type 'tool', which needs one")
        return self


class _ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"  # nothing summarizes, so that is all of it


class _SchemaFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Body):
    effort: str = ""
    format: _SchemaFormat | None = None


class _Metadata(Body):
    user_id: str = ""


def _no_thread(_: object) -> NoReturn:
    raise ValueError("is not supported: the server stores no conversation, so send all of it")


class CountTokensBody(Body):
    """The fields that make a prompt."""

    neutral: ClassVar[Neutral] = {
        **CACHE_HINTS,
        **dict.fromkeys(("service_tier", "speed"), ANY),
        "context_management": _KEEPING_ALL,
        "inference_geo": ["global"],
        "mcp_servers": [[]],
    }
    model: str = ""
    system: System = Field([])
    messages: Messages
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingConfig = _ThinkingConfig(type="adaptive")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _SchemaFormat | None = None  # the beta's name for output_config.format
    # Refused under --unknown-fields warn too, or the next request would come without its history.
    thread: Annotated[None, BeforeValidator(_no_thread)] = None
    chat_template_kwargs: Json | None = None  # an extension

    def chat(self) -> tuple[Chat, FieldNames]:
        messages, names = as_messages(self.system, self.messages)
        choice, thinking = self.tool_choice, _SWITCHES[self.thinking.type]
        chat = Chat(
            messages,
            [tool.as_tool() for tool in self.tools],
            _TOOL_MODES[choice.type] if choice.name is None else choice.name,
            not choice.disable_parallel_tool_use,
            thinking,
            "" if thinking is False else self.output_config.effort,
            write_json(self.chat_template_kwargs) if self.chat_template_kwargs else "",
            continue_final_message=bool(messages and messages[-1].role == "assistant") or None,
        )
        for index in range(len(self.tools)):
            names[f"chat.tools[{index}].parameters_json_schema"] = f"tools[{index}].input_schema"
        renamed = {"json_schema": "output_format"} if self.output_format else {}
        return chat, FieldNames(names | _FIELD_NAMES | renamed, function_key="")


@with_sampling(_SAMPLING)
class MessageBody(CountTokensBody):
    max_tokens: int | None = None
    stop_sequences: Items[str] | None = None
    stream: bool = False
    metadata: _Metadata = _Metadata()
    cache_salt: str = ""  # an extension

    def parsed(self) -> ParsedBody:
        if self.output_format and self.output_config.format:
            raise InvalidRequestError("output_format", "cannot go with output_config.format")
        chat, field_names = self.chat()
        form = self.output_format or self.output_config.format
        sampling = self.set_values(*_SAMPLING, max_new_tokens="max_tokens", stop="stop_sequences")
        return ParsedBody(
            inputs=[chat],
            sampling=sampling | self.thinking.set_values(max_reasoning_tokens="budget_tokens"),
            output={"echo_prompt": False, "separate_reasoning": True},
            truncation=None,
            constraint=schema_constraint(form.definition) if form else None,
            field_names=field_names,
            cache_salt=salt_of(self.metadata.user_id, self.cache_salt),
            api_defaults={"top_k": 0},
            prompt_only=self.max_tokens == 0,
        )
