"""The request bodies of Hugging Face endpoints, their handlers and TGI."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, TypeAdapter

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_INT32, check_size
from tokenwire_server.api.request import SAMPLING_TYPES, Input, TokenIds, Truncation
from tokenwire_server.transport.http.body.base import (
    ANY,
    Body,
    Json,
    Neutral,
    Texts,
    with_sampling,
)
from tokenwire_server.transport.http.body.constraints import ResponseFormat, StructuredOutputs, one_constraint
from tokenwire_server.transport.http.body.field_names import FieldNames
from tokenwire_server.transport.http.body.parsed import MAX_REPLIES, ParsedBody
from tokenwire_server.transport.http.openai.bodies import ChatBody
from tokenwire_server.transport.http.openai.messages import Messages, as_messages
from tokenwire_server.transport.http.pooling.base import truncation_or

_Truncation = Annotated[Truncation, *truncation_or({"only_first": Truncation.KEEP_START})]
_MESSAGES = TypeAdapter(Messages)
# This API takes every other sampling parameter under its own name. `stop` has two names, and its own fields.
_ABSENT = ("presence_penalty", "max_reasoning_tokens", "ignore_eos", "logit_bias", "stop", "stop_token_ids")
_SAMPLING = [name for name in SAMPLING_TYPES if name not in _ABSENT]
_FIELD_NAMES = {
    "sampling.": "parameters.",
    "truncation": "parameters.truncation",
    "max_prompt_tokens": "parameters.truncate",
    "token_ids": "inputs",
    "prompt": "inputs",
    "chat.messages": "inputs",
    "chat": "inputs",
}


class Options(Body):
    """Options of Hugging Face's hosting platform. They have no effect: no reply is cached or waited for."""

    neutral: ClassVar[Neutral] = {"use_cache": ANY, "wait_for_model": ANY}


@with_sampling(_SAMPLING)
class Parameters(Body):
    neutral: ClassVar[Neutral] = {
        "best_of": [1],
        "num_return_sequences": [1],
        "top_n_tokens": [0],
        "watermark": [False],
        "decoder_input_details": [False],
        "clean_up_tokenization_spaces": [False],
        "use_cache": ANY,  # no reply depends on it
    }
    do_sample: bool | None = None
    stop: Texts | None = None
    stop_sequences: Texts | None = None  # the older name
    truncation: _Truncation | None = None
    truncate: int | None = Field(default=None, ge=1, le=MAX_INT32)
    return_full_text: bool | None = None
    details: bool = False
    stream: bool = False
    grammar: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    adapter_id: str = ""
    pad_token_id: int | None = None  # no reply is padded

    def sampling(self, do_sample_temperature: float) -> Json:
        sampling = self.set_values(*_SAMPLING)
        if stops := [*(self.stop or ()), *(self.stop_sequences or ())]:
            sampling["stop"] = stops
        if self.do_sample is False:  # as in transformers, whatever the temperature
            sampling["temperature"] = 0
        elif self.do_sample:
            sampling.setdefault("temperature", do_sample_temperature)
        return sampling


class _Seq2SeqSettings(Parameters):
    # An encoder-decoder model counts its decoder's start token in these.
    max_length: int | None = Field(default=None, ge=2)
    min_length: int | None = Field(default=None, ge=0)

    def sampling(self, do_sample_temperature: float) -> Json:
        lengths = self.set_values(max_new_tokens="max_length", min_new_tokens="min_length")
        return {name: max(0, n - 1) for name, n in lengths.items()} | super().sampling(do_sample_temperature)


class _Seq2SeqParameters(_Seq2SeqSettings):
    generate_parameters: _Seq2SeqSettings | None = None  # where summarization and translation have them


def _as_inputs(value: object) -> object:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        if all(isinstance(entry, dict) for entry in value):
            return _MESSAGES.validate_python(value)
        if all(type(entry) is int for entry in value):
            return TokenIds(value)
        if all(isinstance(entry, str) for entry in value):
            return tuple(value)
    raise ValueError("must be text, or a list of texts, of messages or of token ids")


class InputsBody(Body):
    inputs: Annotated[Any, BeforeValidator(_as_inputs, str | list[str] | list[int] | Messages)]
    parameters: Parameters = Parameters()
    options: Options | None = None
    stream: bool = False

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, tuple)

    def settings(self) -> Parameters:
        return self.parameters

    def parsed(self, do_sample_temperature: float) -> ParsedBody:
        parameters = self.settings()
        if self.is_batch:
            check_size("inputs", len(self.inputs), MAX_REPLIES, "entries")
        output = parameters.set_values(echo_prompt="return_full_text")
        if parameters.details:
            output["top_logprobs"] = 0
        own = parameters.grammar.constraint() if parameters.grammar else None
        constraint, names = one_constraint(own, "grammar", parameters.structured_outputs, "parameters.")
        source: Input = (
            Chat(as_messages("inputs", self.inputs)) if isinstance(self.inputs, list) else self.inputs
        )
        return ParsedBody(
            inputs=self.inputs if self.is_batch else [source],
            sampling=parameters.sampling(do_sample_temperature),
            output=output,
            truncation=parameters.truncation,
            constraint=constraint,
            field_names=FieldNames(_FIELD_NAMES | names),
            max_prompt_tokens=parameters.truncate,
        )


class Seq2SeqBody(InputsBody):
    """For an encoder-decoder model, which Hugging Face's summarization and translation tasks call."""

    parameters: _Seq2SeqParameters = _Seq2SeqParameters()

    def settings(self) -> Parameters:
        inner = self.parameters.generate_parameters
        values = inner.set_values(*inner.model_fields_set) if inner else {}
        if twice := values.keys() & self.parameters.model_fields_set:
            raise InvalidRequestError(f"parameters.{min(twice)}", "is in generate_parameters too")
        return self.parameters.model_copy(update=values)


class MessagesBody(ChatBody):
    # Callers whose host insists on `inputs` send an empty one.
    neutral: ClassVar[Neutral] = {**ChatBody.neutral, "inputs": ["", [], {}], "parameters": [{}]}
    options: Options | None = None

    def api_defaults(self, count: int = 1) -> Json:
        """Keep the default top-k, since an endpoint's handler calls `generate`, which has one."""
        return {name: value for name, value in super().api_defaults(count).items() if name != "top_k"}


def read_body(is_seq2seq: bool, data: Json) -> InputsBody | ChatBody:
    if data.get("messages") is not None:
        return MessagesBody.read(data)
    return (Seq2SeqBody if is_seq2seq else InputsBody).read(data)
