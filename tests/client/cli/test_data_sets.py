"""The shapes of data sets, in each format that they are saved in."""

import csv
import datetime
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from tokenwire._cli.rows.input import read_batch
from tokenwire._cli.rows.row import Columns, Defaults, Row


def chat(**turns):
    return [{"role": role.rstrip("_"), "content": content} for role, content in turns.items()]


def sharegpt(**turns):
    return [{"from": role, "value": value} for role, value in turns.items()]


ASKED, GOOD, BAD = chat(user="Sky?"), chat(assistant="Blue"), chat(assistant="Red")
SYSTEM = chat(system="Be brief")
CHAT_PAIR = {"prompt": ASKED, "chosen": GOOD, "rejected": BAD}
TEXT_PAIR = {"prompt": "The sky is", "chosen": " blue", "rejected": " red"}
CALL = {"name": "look", "arguments": {"at": "sky"}}


def save(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(records[0])
            writer.writerows(
                [v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records
            )
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    else:
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def rows_of(path, **columns):
    return read_batch(str(path), None, None, Columns(**columns)).rows


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
@pytest.mark.parametrize(
    ("saved", "fields"),
    [
        (
            {"conversations": sharegpt(Human="Sky?", GPT="Blue"), "system": "Be brief"},
            {"messages": SYSTEM + ASKED + GOOD},
        ),
        (
            {
                "conversations": sharegpt(human="Sky?", function_call=json.dumps(CALL), observation="blue"),
                "tools": '[{"name": "look"}]',
            },
            {
                "messages": [*ASKED, {"role": "assistant", "tool_calls": [CALL]}, *chat(tool="blue")],
                "tools": [{"name": "look"}],
            },
        ),
        (
            {"messages": [*ASKED, BAD[0] | {"weight": 0}, *ASKED, GOOD[0] | {"weight": 1}]},
            {"messages": ASKED + BAD + ASKED + GOOD},
        ),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {"prompt": "Add\n1 2", "completion": "3"}),
        ({"instruction": "", "input": "1 2", "system": ""}, {"prompt": "1 2"}),
        (
            {"instruction": "Sky?", "system": "Be brief", "history": [["Sky?", "Red"]], "output": "Blue"},
            {"prompt": SYSTEM + ASKED + BAD + ASKED, "completion": "Blue"},
        ),
        (TEXT_PAIR, TEXT_PAIR),
        ({"chosen": "The sky is blue", "rejected": "The sky is red"}, TEXT_PAIR),
        ({"instruction": "The sky is", "chosen": " blue", "rejected": " red"}, TEXT_PAIR),
        (CHAT_PAIR, CHAT_PAIR),
        (
            {"prompt": SYSTEM + ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
            CHAT_PAIR | {"prompt": SYSTEM + ASKED},
        ),
        ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, CHAT_PAIR),
        (
            {"prompt": "Sky?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
            CHAT_PAIR | {"prompt": "Sky?"},
        ),
        (
            {"prompt": "Sky?", "chosen": SYSTEM + ASKED + GOOD, "rejected": SYSTEM + ASKED + BAD},
            CHAT_PAIR | {"prompt": SYSTEM + ASKED},
        ),
        (
            {
                "conversations": sharegpt(human="Sky?"),
                "chosen": sharegpt(gpt="Blue")[0],
                "rejected": sharegpt(gpt="Red")[0],
            },
            CHAT_PAIR,
        ),
    ],
)
def test_every_shape_in_every_format(tmp_path, suffix, saved, fields):
    rows = rows_of(save(tmp_path / f"in.{suffix}", [saved, saved]))
    assert [(row.problem, row.fields) for row in rows] == [(None, fields)] * 2
    assert [row.line for row in rows] == ([2, 3] if suffix == "csv" else [1, 2])


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ({"chosen": "Blue", "rejected": "Red"}, "do not start with the same prompt"),
        ({"question": "Sky?", "chosen": "It is blue", "rejected": "It is red"}, "--prompt-column question"),
        ({"prompt": None, "chosen": "It is blue", "rejected": "It is red"}, "its prompt is empty"),
        ({"prompt": "Sky?", "chosen": GOOD, "rejected": "Red"}, "both be text, or both be messages"),
        ({"messages": [*ASKED, BAD[0] | {"weight": 0}]}, "has weight 0"),
        ({"messages": [ASKED[0] | {"value": "Sea?"}]}, "two values for its content"),
        ({"conversations": ["Sky?", "Blue"]}, "conversations must be a list of messages"),
        ({"chosen": SYSTEM + ASKED + GOOD, "rejected": SYSTEM + chat(user="Sea?") + BAD}, "no one prompt"),
        ({"prompt": chat(user="Sea?"), "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "other messages"),
        ({"instruction": None, "output": "3"}, "this row has no instruction"),
        ({"instruction": "Add", "input": 1}, "must both be text"),
    ],
)
def test_a_row_of_no_clear_shape_names_the_cause(tmp_path, saved, problem):
    bad, good = rows_of(save(tmp_path / "in.json", [saved, TEXT_PAIR]), kept=["question"])
    assert (problem in bad.problem, good.problem) == (True, None)


def test_parquets_own_types_are_read_as_json_would_hold_them(tmp_path):
    tools = [[{"name": "f", "parameters": {key: 1}}] for key in "ab"]
    columns = {
        "prompt": pyarrow.array(["a", "b"]).dictionary_encode(),
        "tools": tools,
        "top_k": [3.0, float("nan")],
        "logit_bias": pyarrow.array([[(5, 1.0)], None], pyarrow.map_(pyarrow.int32(), pyarrow.float64())),
        "json_schema": pyarrow.array(['{"const": null}', None], pyarrow.json_()),
        "id": [datetime.date(2026, 1, 2), None],
        "__index_level_0__": [7, 9],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in")
    first, second = (row.fields for row in rows_of(tmp_path / "in"))
    assert json.dumps([*first.values()]) == json.dumps(
        ["a", tools[0], 3, {"5": 1.0}, {"const": None}, "2026-01-02"]
    )
    assert [*second.values()] == ["b", tools[1], None, None, None, None]


def test_parquet_is_limited_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenwire._cli.rows.input.MAX_BYTES", 50_000)
    with pytest.raises(ValueError, match="unpacks to more than 50,000 bytes"):
        rows_of(save(tmp_path / "in.parquet", [{"prompt": "a" * 1000}] * 100))


def test_a_client_without_pyarrow_is_told_what_to_install(tmp_path, monkeypatch):
    path = save(tmp_path / "in.parquet", [TEXT_PAIR])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match="Parquet needs pyarrow; run `pip install pyarrow`"):
        rows_of(path)


@pytest.mark.parametrize(
    ("text", "prompts"), [('[\n"a",\n"b"]', ["a", "b"]), ('["a"] or not?\nb', ['["a"] or not?', "b"])]
)
def test_an_array_of_texts_is_prompts(tmp_path, text, prompts):
    (tmp_path / "in").write_text(text)
    assert [row.fields["prompt"] for row in rows_of(tmp_path / "in")] == prompts


def test_an_empty_system_cell_leaves_the_flag_in_force():
    keywords = Defaults(True, False, "Be brief", {}).keywords_for(Row(1, {"prompt": "Sky?", "system": ""}))
    assert keywords == {"messages": SYSTEM + ASKED}
