"""What a streamed reply leaves on the screen and in its scrollback."""

import io
import re
import sys

import pytest

from tokenwire._cli.commands.chat import markdown_view
from tokenwire._cli.commands.chat.markdown_blocks import MAX_UNSETTLED_CHARACTERS, split_settled

HEIGHT, WIDTH = 10, 60


class Screen(io.TextIOWrapper):
    def isatty(self):
        return True


def play(output):
    """The lines that a terminal is left with. Any code but a colour or a redraw stays in them."""
    lines, row = [""], 0
    for part in re.split(r"(\n|\x1b\[1A|\r?\x1b\[2K)", re.sub(r"\x1b\[([\d;]*m|\?25[hl])", "", output)):
        if part == "\n":
            row += 1
            lines += [""] * (row + 1 - len(lines))
        elif part == "\x1b[1A":
            row = max(row - 1, len(lines) - HEIGHT, 0)
        else:
            lines[row] = "" if part.endswith("\x1b[2K") else lines[row] + part
    assert max(map(len, lines)) <= WIDTH
    return "\n".join(lines[:row]).split("\n")


@pytest.fixture
def show(monkeypatch):
    def run(text, step=3):
        screen = Screen(io.BytesIO(), encoding="utf-8", newline="")
        with monkeypatch.context() as patch:
            for name, value in {"TERM": "xterm", "LINES": HEIGHT, "COLUMNS": WIDTH}.items():
                patch.setenv(name, str(value))
            patch.setattr(markdown_view, "SECONDS_BETWEEN_FRAMES", 0)
            patch.setattr(sys, "stdout", screen)
            with markdown_view.markdown_block() as write:
                for at in range(0, len(text), step):
                    write(text[at : at + step])
        return play(screen.buffer.getvalue().decode())

    return run


@pytest.mark.parametrize("step", [1, 1000])
def test_markdown_is_drawn_however_it_is_split(show, step):
    text = "A **List<int>**\nof [x](http://a.b)\n\n1. one\n\n2. two\n\n```py\nif a:\n\n    b\n```\n[1]: End"
    assert show(text, step) == [
        *("A List<int>", "of x (http://a.b)", ""),
        *(" 1 one", " 2 two", ""),
        *("if a:", "", "    b", ""),
        "[1]: End",
    ]


LONG_BLOCKS = {
    "code": ("```py\n", "# *word{}* and more to fill the line\n", "```"),
    "code in a list": ("1. Run\n   ```\n", "   # *word{}* and more to fill the line\n", "   ```"),
    "list": ("", "- word{} and more to fill the line\n", ""),
    "table": ("|a|b|\n|-|-|\n", "|word{}|and more to fill the line|\n", ""),
    "one line": ("", "word{} and more to fill the line ", ""),
    "paragraphs": ("", "word{} and more to fill the line\n\n", ""),
}


@pytest.mark.parametrize(("start", "item", "end"), LONG_BLOCKS.values(), ids=LONG_BLOCKS)
def test_a_reply_longer_than_the_screen_is_shown_once(show, start, item, end):
    lines = show(start + "".join(map(item.format, range(130))) + end + "\n\n**End**", step=700)
    text = "\n".join(lines)
    assert re.findall(r"word(\d+)", text) == [str(number) for number in range(130)]
    assert (lines[-1], text.count("*"), "|" in text) == ("End", 260 if "*" in item else 0, False)


@pytest.mark.parametrize(
    ("start", "item", "_"), [*LONG_BLOCKS.values(), ("", "x" * 40, ""), ("", "\n" * 40, "")]
)
def test_what_is_redrawn_does_not_grow_with_the_reply(start, item, _):
    unsettled = start
    for _ in range(20):
        unsettled += item * 20
        if split := split_settled(unsettled):
            unsettled = split.rest
        assert len(unsettled) <= MAX_UNSETTLED_CHARACTERS


@pytest.mark.parametrize(
    "text",
    [
        "a\x1b]0;title\x07 \x9b2J \x08\r",
        "a&#27;[2J &#x1b;]0;b&#7; &#155;2J &#13; &#12;",
        "[a](http://b/\x1b) ![c](http://d) [e](&#27;]8;;f)",
        "<http://a/%1B%5D0;b%07%C2%9B>",
        "```\x1b]0;a\n\x1b]0;b\n```",
        "|a|\n|-|\n|&#27;]0;b <http://a/%1B]>|",
    ],
)
def test_a_model_cannot_send_codes(show, text):
    lines = show(text)
    assert any(lines)
    assert all(line.isprintable() for line in lines)


def test_the_markup_of_rich_is_only_text(show):
    assert show("[link=http://a]b[/link] [/red] :smile:") == ["[link=http://a]b[/link] [/red] :smile:"]
