"""The encodings that docs/cli.md promises."""

import pytest

from tokenwire._cli.terminal.text_input import whole_text

UTFS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", UTFS)
def test_any_text_is_read_after_a_bom(encoding):
    assert whole_text("\ufeffПривет\r\n🦙\r".encode(encoding)) == "Привет\n🦙\n"


def test_utf_8_needs_no_bom():
    assert whole_text("Привет".encode()) == "Привет"


@pytest.mark.parametrize("encoding", UTFS)
def test_released_files_that_start_in_ascii_need_none_either(encoding):
    assert whole_text("Hi, Привет".encode(encoding)) == "Hi, Привет"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xef\xbb\xbfa\r\nCaf\xe9", "line 2 is not UTF-8 text"),
        (b"\xff\xfea\0b", "line 1 is not UTF-16 text"),
    ],
)
def test_other_bytes_are_refused(data, message):
    with pytest.raises(UnicodeError, match=message):
        whole_text(data)
