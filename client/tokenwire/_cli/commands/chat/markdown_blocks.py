"""Parses a streamed reply as Markdown, and finds its settled prefix, which more text cannot change."""

from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

# A longer block is cut, since all that is unsettled is parsed and drawn again and again.
MAX_UNSETTLED_CHARACTERS = 3000

# rich would leave out what these rules match, such as the <int> of List<int> and an image's address.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["reference", "image"])
# The lines that open a block, and have to open it again after a cut.
_OPENING_LINES = {"fence": 1, "table_open": 2}


class Split(NamedTuple):
    settled: str
    rest: str
    blank_line_between: bool


def parse(text: str) -> list[Token]:
    tokens = _PARSER.parse(text)
    for token in tokens:
        for child in token.children or ():
            if child.type == "softbreak":  # a model's line breaks are deliberate, as in a poem
                child.type = "hardbreak"
    return tokens


def split_settled(text: str) -> Split | None:
    too_long = len(text) > MAX_UNSETTLED_CHARACTERS
    lines = [f"{line}\n" for line in text.split("\n")]
    # The line that is being written may yet turn out to belong to the block above it.
    tokens = _PARSER.parse(text if too_long else "".join(lines[:-1]))

    def before_last(level: int, kind: str = "") -> int:
        starts = [
            one.map[0] for one in tokens if one.map and one.level == level and one.type.startswith(kind)
        ]
        return sum(map(len, lines[: starts[-1]])) if len(starts) > 1 else 0

    if cut := before_last(level=0):
        return Split(text[:cut], text[cut:], blank_line_between=True)
    if not too_long:
        return None
    if cut := before_last(level=1, kind="list_item"):
        return Split(text[:cut], text[cut:], blank_line_between=False)
    return _split_inside_block(text, _opening(tokens, lines))


def _opening(tokens: list[Token], lines: list[str]) -> str:
    """The first lines of the code block or the table that the text ends in, however deep that lies."""
    last_line = "".join(lines).rstrip().count("\n")
    for token in tokens:
        if token.type in _OPENING_LINES and token.map and token.map[0] < last_line < token.map[1]:
            opening = "".join(lines[token.map[0] :][: _OPENING_LINES[token.type]])
            return opening if len(opening) < MAX_UNSETTLED_CHARACTERS // 4 else ""
    return ""


def _split_inside_block(text: str, opening: str) -> Split:
    earliest, latest = len(text) - MAX_UNSETTLED_CHARACTERS // 2, len(text.rstrip())
    cut = text.rfind("\n", earliest, latest) + 1 or text.rfind(" ", earliest, latest) + 1 or len(text)
    return Split(text[:cut], opening + text[cut:], blank_line_between=text.endswith("\n\n", 0, cut))
