"""Where the images in a tool's result go, for templates that show only a user's."""

from collections.abc import Sequence
from itertools import groupby

from tokenwire_server.api.conversation import Message


def moved_to_user(messages: Sequence[Message]) -> list[Message]:
    """Each run of results keeps its text, and a user's message after it has the images."""
    arranged = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result and (images := [image for message in run for image in message.images]):
            run = [
                *(message.with_parts([message.text]) for message in run),
                Message("user", "", parts=images),
            ]
        arranged += run
    return arranged
