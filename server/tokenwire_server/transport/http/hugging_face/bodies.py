"""The request bodies of `POST /`, in the format of Hugging Face endpoints and their handlers."""

from typing import Any, ClassVar

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.request import Input
from tokenwire_server.transport.http.bodies import Body, Json, Neutral, Texts, TruncationName, with_sampling
from tokenwire_server.transport.http.openai.bodies import ChatBody
from tokenwire_server.transport.http.openai.messages import Messages, as_messages
from tokenwire_server.transport.http.parsed_body import ParsedBody
from tokenwire_server.transport.http.response_format import ResponseFormat

_EITHER = [True, False]
_SAMPLING = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "seed",
)
_FIELD_NAMES = {
    "sampling.": "parameters.",
    "truncation": "parameters.truncation",
    "json_schema": "parameters.grammar",
    "regex": "parameters.grammar",
    "prompt": "inputs",
    "chat.messages": "inputs",
    "chat": "inputs",
}


class _Options(Body):
    """Options of Hugging Face's hosting platform. They have no effect: no reply is cached or waited for."""

    neutral: ClassVar[Neutral] = {"use_cache": _EITHER, "wait_for_model": _EITHER}


@with_sampling(_SAMPLING)
class _Parameters(Body):
    neutral: ClassVar[Neutral] = {
        "best_of": [1],
        "num_beams": [1],
        "num_return_sequences": [1],
        "typical_p": [1],
        "length_penalty": [1],
        "no_repeat_ngram_size": [0],
        "top_n_tokens": [0],
        "watermark": [False],
        "decoder_input_details": [False],
        "clean_up_tokenization_spaces": [False],
        "early_stopping": _EITHER,  # only beam search reads it
        "use_cache": _EITHER,  # no reply depends on it
    }
    do_sample: bool | None = None
    stop: Texts | None = None
    stop_sequences: Texts | None = None  # the older name
    truncation: TruncationName | None = None
    return_full_text: bool | None = None
    details: bool = False
    stream: bool = False
    grammar: ResponseFormat | None = None
    adapter_id: str = ""
    pad_token_id: int | None = None  # no reply is padded

    def sampling(self, default_temperature: float) -> Json:
        sampling = self.set_values(*_SAMPLING)
        if stops := [*(self.stop or ()), *(self.stop_sequences or ())]:
            sampling["stop"] = stops
        if self.do_sample is False:  # as in transformers, whatever the temperature
            sampling["temperature"] = 0
        elif self.do_sample and not default_temperature:
            sampling.setdefault("temperature", 1)
        return sampling


class _InputMessages(Body):
    inputs: Messages


class InputsBody(Body):
    inputs: Any
    parameters: _Parameters = _Parameters()
    options: _Options | None = None
    stream: bool = False

    def parsed(self, default_temperature: float) -> ParsedBody:
        parameters = self.parameters
        output = parameters.set_values(echo_prompt="return_full_text")
        if parameters.details:
            output["top_logprobs"] = 0
        return ParsedBody(
            inputs=[self._input()],
            sampling=parameters.sampling(default_temperature),
            output=output,
            truncation=parameters.truncation,
            constraint=parameters.grammar.constraint() if parameters.grammar else None,
            field_names=_FIELD_NAMES,
        )

    def _input(self) -> Input:
        if isinstance(self.inputs, str):
            return self.inputs
        if not (isinstance(self.inputs, list) and all(isinstance(entry, dict) for entry in self.inputs)):
            raise InvalidRequestError("inputs", "must be text, or a list of messages")
        return Chat(as_messages("inputs", _InputMessages.read({"inputs": self.inputs}).inputs))


class _MessagesBody(ChatBody):
    # Callers whose host insists on `inputs` send an empty one.
    neutral: ClassVar[Neutral] = {**ChatBody.neutral, "inputs": ["", [], {}], "parameters": [{}]}
    options: _Options | None = None


def read_body(data: Json) -> InputsBody | ChatBody:
    return (InputsBody if data.get("messages") is None else _MessagesBody).read(data)
