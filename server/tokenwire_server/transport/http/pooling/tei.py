"""text-embeddings-inference's /embed, /predict and /rerank."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from tokenwire_server.api.errors import InvalidRequestError, WrongTaskError
from tokenwire_server.api.pooling import Pooling, Task
from tokenwire_server.api.prefill import Pooled, TextPair, check_count
from tokenwire_server.api.request import Truncation
from tokenwire_server.transport.http.body.base import Items, Json, Texts, described_as
from tokenwire_server.transport.http.pooling.base import PoolingBody, RankingBody, best_first, label_scores


class _TeiBody(PoolingBody):
    is_bare: ClassVar[bool] = True
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"

    def truncation_mode(self) -> Truncation | None:
        is_left = self.truncation_direction.lower() == "left"
        if self.truncate is None:
            if is_left:  # the server's default may cut the other end
                raise InvalidRequestError("truncation_direction", "needs truncate")
            return self.truncation
        cut = Truncation.KEEP_END if is_left else Truncation.KEEP_START
        return self.either_truncation("truncate", cut if self.truncate else Truncation.REFUSE)


class TeiEmbedBody(_TeiBody):
    serves: ClassVar[Task] = "embed"
    inputs: Texts
    normalize: bool | None = True
    prompt_name: str | None = None
    dimensions: int | None = None

    def request_fields(self, pooling: Pooling) -> Json:
        check_count("inputs", len(self.inputs))
        fields = self.set_values("inputs", "normalize", "prompt_name", "dimensions")
        return fields | {"truncation": self.truncation_mode()}

    def reply(self, results: Sequence[Pooled]) -> Any:
        return [each.values for each in results]


def _as_sequence(field: str, value: object) -> str | TextPair:
    match value:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)]:
            return TextPair(first, second)
    raise InvalidRequestError(
        field, "must be a text or a pair; a batch is a list of lists of one text or two"
    )


class PredictBody(_TeiBody):
    """A list of two texts is one pair, and only a list of lists is a batch."""

    inputs: Annotated[Any, described_as(str | list[str] | list[list[str]])]
    raw_scores: bool = False

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and bool(self.inputs) and isinstance(self.inputs[0], list)

    def request_fields(self, pooling: Pooling) -> Json:
        if pooling.classifies_tokens:
            raise WrongTaskError("this model labels each token: POST / or /classify")
        if self.is_batch:
            check_count("inputs", len(self.inputs))
            inputs = [_as_sequence(f"inputs[{index}]", each) for index, each in enumerate(self.inputs)]
        else:
            inputs = [_as_sequence("inputs", self.inputs)]
        activation = "none" if self.raw_scores else None
        return {"inputs": inputs, "truncation": self.truncation_mode(), "activation": activation}

    def reply(self, results: Sequence[Pooled]) -> Any:
        return [*map(label_scores, results)] if self.is_batch else label_scores(results[0])


class TeiRerankBody(RankingBody, _TeiBody):
    field_names: ClassVar[Mapping[str, str]] = {"inputs": "texts"}
    texts: Items[str]
    raw_scores: bool = False
    return_text: bool = False

    def request_fields(self, pooling: Pooling) -> Json:
        pairs, activation = self.pairs(pooling, self.texts), "none" if self.raw_scores else "sigmoid"
        return {"inputs": pairs, "truncation": self.truncation_mode(), "activation": activation}

    def reply(self, results: Sequence[Pooled]) -> Any:
        def entry(index: int) -> Json:
            text = {"text": self.texts[index]} if self.return_text else {}
            return {"index": index, "score": label_scores(results[index])[0]["score"], **text}

        return [*map(entry, best_first([each.values[0] for each in results]))]
