"""Turns the bytes of a text file into text: the config, the files that it names, and chat templates."""

import json
import re


def decoded(data: bytes) -> str:
    """`data` in the UTF that its first bytes show, with LF line ends."""
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
