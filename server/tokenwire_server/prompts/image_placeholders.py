"""Writes the processor's text for each image where the chat template has put its placeholder."""

from collections.abc import Sequence

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.image_inputs import Image, ImageText
from tokenwire_server.prompts.chat.template import Rendered
from tokenwire_server.prompts.vocabulary import Vocabulary

_TYPED = "has text that would become an image's token"


def with_images_expanded(rendered: Rendered, images: Sequence[Image]) -> Rendered:
    if not (texts := _texts(images)):
        return rendered
    frame, text = (each.split(texts[0].placeholder) for each in (rendered.frame, rendered.text))
    if len(frame) != len(texts) + 1:
        shown = f"{len(frame) - 1} images where the chat has {len(texts)}"
        raise InvalidRequestError(images[0].field, f"the model's chat template would show {shown}")
    if len(text) != len(frame):
        raise InvalidRequestError("chat", _TYPED)

    def joined(pieces: list[str]) -> str:
        return pieces[0] + "".join(t.expansion + piece for t, piece in zip(texts, pieces[1:], strict=True))

    return Rendered(joined(text), joined(frame))


def image_token_ids(images: Sequence[Image], vocabulary: Vocabulary) -> set[int]:
    """The special tokens that the processor writes for these images, which the template may not name."""
    written = "".join(text.expansion for text in _texts(images))
    return set(vocabulary.special_in(written).values()) if written else set()


def check_image_tokens(token_ids: list[int], images: Sequence[Image]) -> None:
    """Refuse a prompt with more image tokens than its images have. Not all tokenizers make them special."""
    texts = _texts(images)
    if texts and token_ids.count(texts[0].token_id) != sum(text.token_count for text in texts):
        raise InvalidRequestError("chat", _TYPED)


def _texts(images: Sequence[Image]) -> list[ImageText]:
    texts = [image.text for image in images if image.text]
    if len(texts) < len(images):
        raise InvalidRequestError(images[0].field, "is an image, which Classify and Embed do not take")
    return texts
