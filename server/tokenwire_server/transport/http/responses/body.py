"""The body of `POST /v1/responses`, and its translation into the service's terms."""

from functools import cached_property
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.request import Constraint, Truncation
from tokenwire_server.transport.http.body.base import ANY, Body, Json, Neutral
from tokenwire_server.transport.http.body.constraints import one_constraint, schema_constraint
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.body.parsed import ParsedBody
from tokenwire_server.transport.http.openai.common import (
    SAMPLING_FIELD_NAMES,
    TEMPLATE_FIELD_NAMES,
    GenerationBody,
    TemplateFields,
)
from tokenwire_server.transport.http.responses.items import InputItems, as_messages
from tokenwire_server.transport.http.responses.tools import Toolbox, ToolChoice, Tools

_TRUNCATIONS = {"auto": Truncation.KEEP_END, "disabled": Truncation.REFUSE}
_FIELD_NAMES = {
    "sampling.max_new_tokens": "max_output_tokens",
    **SAMPLING_FIELD_NAMES,
    **TEMPLATE_FIELD_NAMES,
    "chat.thinking": "reasoning.effort",
    "chat.reasoning_effort": "reasoning.effort",
    "chat.messages": "input",
    "chat.": "",
    "chat": "input",
}


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None  # every schema is enforced

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("a schema goes with type 'json_schema', which needs one")
        return self

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        return schema_constraint({"type": "object"} if self.definition is None else self.definition)


class _Text(Body):
    neutral: ClassVar[Neutral] = {"verbosity": ["medium"]}
    format: _Format = _Format()


class _Reasoning(Body):
    # The thinking itself is returned, so there is nothing to summarize.
    neutral: ClassVar[Neutral] = {"summary": ANY, "generate_summary": ANY, "context": ["auto"]}
    effort: str = ""


class ResponseBody(TemplateFields, GenerationBody):
    neutral: ClassVar[Neutral] = {
        **GenerationBody.neutral,
        "background": [False],
        "client_metadata": ANY,  # Codex's ids of its session and turn
        "include": [[], ["reasoning.encrypted_content"]],  # the thinking comes as plain text
        "max_tool_calls": ANY,  # it counts only hosted tools
        "stream_options": ANY,  # the last event always has the usage
        "top_logprobs": [0],
    }
    input: InputItems
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Tools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    truncation: Literal["auto", "disabled"] | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def parsed(self) -> ParsedBody:
        messages, item_names = as_messages(self.instructions or "", self.input)
        toolbox = self.toolbox
        chat = Chat(
            messages,
            toolbox.functions,
            toolbox.choice(self.tool_choice),
            self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )
        own = self.text.format.constraint()
        constraint, constraint_names = one_constraint(own, "text.format", self.structured_outputs)
        return ParsedBody(
            inputs=[self.with_template_fields(chat)],
            sampling=self.sampling("max_output_tokens"),
            output={"echo_prompt": False, "separate_reasoning": True},
            truncation=_TRUNCATIONS[self.truncation] if self.truncation else None,
            constraint=constraint,
            field_names=FieldNames(
                item_names | toolbox.field_names | constraint_names | _FIELD_NAMES, function_key=""
            ),
            cache_salt=self.salt(),
            api_defaults=self.api_defaults(),
        )

    def echoed(self) -> Json:
        """The request's settings that a response repeats."""
        names = ("instructions", "max_output_tokens", "temperature", "top_p", "truncation", "tool_choice")
        form = self.text.format
        return {
            **{name: getattr(self, name) for name in names},
            "parallel_tool_calls": self.parallel_tool_calls,
            "tools": self.toolbox.echoed,
            "text": {"format": form.set_values("type", "name", "description", "strict", schema="definition")},
            "reasoning": {"effort": self.reasoning.effort or None, "summary": None},
            "store": False,
        }
