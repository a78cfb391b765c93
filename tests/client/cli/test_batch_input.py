"""The files that `tokenwire batch` reads."""

import json
from dataclasses import replace

import pytest

from tokenwire._cli.rows.input import read_batch
from tokenwire._cli.rows.row import Columns, Defaults, Row

TABLE = 'id,prompt,temperature,ignore_eos\na,"Café, ""x""\nnext",0.5,true\nb,Bye,,\n'
CALLS = [{"prompt": 'Café, "x"\nnext', "temperature": 0.5, "ignore_eos": True}, {"prompt": "Bye"}]
JSON_LINES = "".join(json.dumps(call, ensure_ascii=False) + "\n" for call in CALLS)
RAW = Defaults(as_chat=False, raw=False, system=None, options={})


@pytest.fixture
def read(tmp_path):
    def run(content, name="in.txt", format_name=None, encoding=None, kept=(), prompt=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_batch(str(tmp_path / name), format_name, encoding, Columns(kept, prompt)).rows

    return run


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.replace("\n", "\r\n").encode("utf-16"),
        TABLE.replace("\n", "\r"),
        f"Conversations\n{TABLE}",
        f"Here it is:\n```csv\n{TABLE}```\n\n",
        'ID;Prompt ;Temperature;Ignore EOS;\na;"Café, ""x""\nnext";0,5;TRUE;\n;;;;\n\nb;Bye',
        'My prompts\t\t\n\nprompt\ttemperature\tignoreEos\n"Café, ""x""\nnext"\t.5\t1\nBye\t\t\n',
        TABLE.replace("b,Bye", "id,prompt,temperature,ignore_eos\nb,Bye"),
        JSON_LINES,
        json.dumps(CALLS),
        json.dumps(CALLS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        JSON_LINES.replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"').encode("utf-16"),
        JSON_LINES.replace("{", "\ufeff{"),
    ],
)
def test_files_as_people_save_them(read, content):
    assert [RAW.keywords_for(row) for row in read(content)] == CALLS


def test_text_after_a_tables_markdown_fence_is_refused(read):
    with pytest.raises(ValueError, match="line 6 ends a Markdown code block, and text follows"):
        read(f"```csv\n{TABLE}```\nAnything else?", "in.csv")


def test_rows_know_their_lines(read):
    assert [(row.line, row.fields["id"]) for row in read(TABLE)] == [(2, "a"), (4, "b")]
    assert read(' a, "b\u2028c \n\nprompt\n') == [
        Row(1, {"prompt": ' a, "b\u2028c'}),
        Row(3, {"prompt": "prompt"}),
    ]


def test_a_lone_column_keeps_its_commas_and_may_be_long(read):
    prompts = [row.fields["prompt"] for row in read(f'prompt\na, b; c\n"d, e"\n{"x" * 200_000}')]
    assert prompts == ["a, b; c", "d, e", "x" * 200_000]


@pytest.mark.parametrize(
    "prompts",
    [
        ["Summarize my emails, messages, and calls"],
        ["Summarize my emails,\xa0messages,\xa0and calls"],
        ["Summarize my emails, messages, and calls", "Why?", "Hello, world"],
        ["Why?", "Explain the words system, prompt, and seed", "How?"],
    ],
)
def test_a_sentence_with_commas_is_not_a_header(read, prompts):
    assert [row.fields["prompt"] for row in read("\n".join(prompts))] == prompts


def test_a_lone_column_keeps_a_row_that_equals_its_header(read, capsys):
    assert [row.fields["prompt"] for row in read("prompt\na\nPrompt\nb", "in.csv")] == ["a", "Prompt", "b"]
    assert "line 3 looks like the header" in capsys.readouterr().err


CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("content", "columns", "keywords"),
    [
        ("Reviews\nText;Label\nHi;1", Columns(["label"], "text"), {"prompt": "Hi"}),
        ("text\nHi, you", Columns(["text"], "text"), {"prompt": "Hi, you"}),
        ("choices,prompt,seed\n[Hi,a,1", Columns(["prompt"], "choices"), {"prompt": "[Hi", "seed": 1}),
        (json.dumps({"question": CHAT}), Columns([], "question"), {"messages": CHAT}),
        (json.dumps({"prompt": CHAT, "completion": []}), Columns(["completion"]), {"messages": CHAT}),
        (json.dumps({"prompt": "a", "messages": CHAT}), Columns(["prompt"], "messages"), {"messages": CHAT}),
    ],
)
def test_the_input_of_a_data_set(read, content, columns, keywords):
    (row,) = read(content, kept=columns.kept, prompt=columns.prompt)
    assert replace(RAW, columns=columns).keywords_for(row) == keywords


@pytest.mark.parametrize(
    ("fields", "message"), [({"text": "a", "prompt": "b"}, "--keep prompt"), ({"prompt": "b"}, "has no text")]
)
def test_no_other_input_stands_in_for_the_prompt_column(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(RAW, columns=Columns(prompt="text")).keywords_for(Row(1, fields))


def test_a_reply_that_is_to_be_continued_is_not_held_out():
    row = {"messages": [*CHAT, {"role": "assistant", "content": "He"}], "continue_final_message": True}
    assert replace(RAW, hold_out=True).keywords_for(Row(1, row)) == row


def test_the_format_and_the_encoding_can_be_given(read):
    rows = read("prompt\nCafé".encode("cp1252"), "in.csv", format_name="lines", encoding="cp1252")
    assert [row.fields["prompt"] for row in rows] == ["prompt", "Café"]


@pytest.mark.parametrize("saved", ["utf-16", "utf-16-le"])
def test_utf_16_can_be_named_with_or_without_a_bom(read, saved):
    assert read("Привет\n".encode(saved), encoding="UTF16") == [Row(1, {"prompt": "Привет"})]


def test_cells_take_the_type_of_their_option(read):
    text = 'prompt;stop;seed;logit_bias;truncation;note\n1;2;3.0;{"4": -1};Keep_End;5\na;["b", "c"]'
    assert [RAW.keywords_for(row) for row in read(text, kept=["note"])] == [
        {"prompt": "1", "stop": "2", "seed": 3, "logit_bias": {4: -1}, "truncation": "keep_end"},
        {"prompt": "a", "stop": ["b", "c"]},
    ]


def test_whole_numbers_as_a_data_frame_writes_them(read):
    (row,) = read('{"id": 1.0, "top_k": 32.0, "top_p": 1.0, "max_new_tokens": 1.5, "seed": 1e17}')
    assert [*map(repr, row.fields.values())] == ["1.0", "32", "1.0", "1.5", "1e+17"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("\n \n", "in.csv", "no rows"),
        (b"a\nCaf\xe9", "in.txt", "line 2 is not UTF-8 text"),
        ("Привет\n".encode("utf-16-le"), "in.txt", "zero bytes; .* give --encoding"),
        (b"PK\x03\x04", "in.xlsx", "save it as CSV"),
        ("question\nWhy?", "in.csv", "a column named prompt"),
        ("prompt,temprature\na,1", "in.csv", "unknown column 'temprature'; rename it 'temperature'"),
        ("text,id\nWhy?,1", "in.csv", "name the column with --prompt-column"),
        ("prompt,label\na\nb", "in.txt", "--keep label"),
        ("My prompts\nprompt,label\na,x\nb,y", "in.txt", "--keep label"),
        ("prompt, gold reply\na, x\nb, y", "in.txt", "--keep gold_reply, .* give --format lines"),
        ("prompt,Prompt\na,b", "in.csv", "'prompt' appears twice"),
        ('prompt,id\n"a,1\nb,2', "in.csv", "line 2: a quote is not closed"),
        (json.dumps({"data": CALLS}, indent=2), "in.json", "not an array of rows"),
        (json.dumps(CALLS, indent=2)[:-1], "in.json", "not JSON at line 10, column 1"),
        ("PAR1\x15", "in.txt", "not a whole Parquet file"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_BYTES", "larger than 2 bytes"), ("MAX_ROWS", "than 2 rows")]
)
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(f"tokenwire._cli.rows.input.{limit}", 2)
    with pytest.raises(ValueError, match=message):
        read("a\nb\nc")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("a,1,b", "column 3 has no name"),
        ("a,1.000", "whole number"),
        ('"a" b,1', "not doubled"),
        (",1", "this has none"),
        ('{"prompt": "a"', "not JSON at column 15"),
        ('{"prompt": " "}', "not blank"),
        ('{"prompt": "a", "label": 1}', "--keep label"),
        ('{"prompt": "a", "prompt": "b"}', "appears twice"),
        ('{"prompt": "a", "id": NaN}', "NaN or an infinity"),
        ('{"prompt": "a", "token_ids": []}', "this has prompt and token_ids"),
        ('{"token_ids": [1], "system": "a"}', "needs a chat"),
        pytest.param('{"prompt": ' + "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_spoils_no_other(read, bad, message):
    first, last = ('{"prompt": "a"}', '{"prompt": "z"}') if bad.startswith("{") else ("prompt,seed", "z,")
    *_, bad_row, last_row = read(f"{first}\n{bad}\n{last}")
    with pytest.raises(ValueError, match=message):
        RAW.keywords_for(bad_row)
    assert (bad_row.line, RAW.keywords_for(last_row)) == (2, {"prompt": "z"})


def test_a_row_overrides_the_flags():
    defaults = Defaults(as_chat=True, raw=False, system="flag", options={"seed": 1, "top_k": 2})
    user = {"role": "user", "content": "Hi"}
    flag, own = ({"role": "system", "content": text} for text in ("flag", "own"))
    for fields, messages in [
        ({"prompt": "Hi"}, [flag, user]),
        ({"prompt": "Hi", "system": "own"}, [own, user]),
        ({"messages": [user]}, [flag, user]),
        ({"messages": [own, user]}, [own, user]),
    ]:
        row = Row(1, fields | {"seed": 0, "top_k": None})
        assert defaults.keywords_for(row) == {"messages": messages, "seed": 0, "top_k": 2}
