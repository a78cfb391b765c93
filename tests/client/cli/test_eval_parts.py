"""How `tokenwire eval` reads its file, and whether its intervals hold what they claim to."""

import json
import random
import sys

import pytest

from tests.client.cli.test_data_sets import save
from tests.support.evaluation import evaluate
from tokenwire._cli.commands.evaluation import intervals
from tokenwire._cli.commands.evaluation.answers import answer_in
from tokenwire._cli.commands.evaluation.measure import Measure
from tokenwire._cli.commands.evaluation.metrics import load_metrics
from tokenwire._cli.commands.evaluation.reading import read_held_out
from tokenwire._cli.parser import build_parser

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
OTHER = REPLY | {"content": "No"}
RAW, CHAT = ({"prompt": "Hi"}, " Yo"), ({"messages": [USER]}, REPLY)


def examples_in(path, *flags):
    found = read_held_out(build_parser().parse_args(["eval", str(path), *flags]))
    return [(e.input, e.label) if hasattr(e, "label") else (e.keywords, *e.replies) for e in found]


@pytest.fixture
def read(tmp_path):
    def read_text(contents, name="data.jsonl", as_chat=False, **columns):
        (tmp_path / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
        flags = [f"--{flag}-column={column}" for flag, column in columns.items()]
        return examples_in(tmp_path / name, *flags, *["--chat"] * as_chat)

    return read_text


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Hi", "completion": " Yo"}, RAW),
        ({"prompt": [USER], "completion": [REPLY]}, CHAT),
        ({"prompt": [USER], "completion": "Yo"}, CHAT),
        ({"messages": [USER, REPLY], "prompt": "Hi", "tools": []}, CHAT),
        (
            {
                "Messages": [
                    USER | {"tool_calls": None},
                    REPLY | {"content": [{"type": "text", "text": "Yo"}]},
                ]
            },
            CHAT,
        ),
        (
            {"messages": [USER, REPLY], "tools": '[{"name": "f"}]'},
            ({"messages": [USER], "tools": [{"name": "f"}]}, REPLY),
        ),
    ],
)
def test_trls_forms(read, row, expected):
    assert read(row) == [expected]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, CHAT),
        ({"messages": [USER, REPLY | {"weight": 1}]}, CHAT),
        ({"instruction": "Hi", "input": "", "output": " Yo"}, RAW),
        ({"prompt": "Hi", "chosen": " Yo", "rejected": " No"}, (*RAW, " No")),
        ({"chosen": [USER, REPLY], "rejected": [USER, OTHER]}, (*CHAT, OTHER)),
        ({"prompt": "Hi", "chosen": [USER, REPLY], "rejected": [USER, OTHER]}, (*CHAT, OTHER)),
        ({"text": "Hi", "label": "kind"}, ("Hi", "kind")),
        ({"question": "Hi", "sentence": "Yo", "labels": [0, 1]}, (["Hi", "Yo"], [0, 1])),
    ],
)
def test_each_shape_in_each_format(tmp_path, capsys, suffix, row, expected):
    assert examples_in(save(tmp_path / f"data.{suffix}", [row])) == [expected]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "columns", "parts"),
    [
        ("Hi", {"image": "a.png"}, ["a.png", "Hi"]),
        ("Hi<image>or<image>", {"images": ["a.png", {"path": "b.png"}]}, ["Hi", "a.png", "or", "b.png"]),
        (
            [{"type": "text", "text": "Hi"}, {"type": "image", "text": None}],
            {"images": ["a.png"]},
            ["Hi", "a.png"],
        ),
        (
            [{"type": "image", "image": "b.png"}, {"type": "image"}],
            {"images": '["a.png"]'},
            ["b.png", "a.png"],
        ),
    ],
)
def test_images_go_where_a_trainer_shows_them(read, tmp_path, content, columns, parts):
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    expected = USER | {"content": [tmp_path / part if part.endswith(".png") else part for part in parts]}
    assert read({"messages": [USER | {"content": content}, REPLY], **columns}) == [
        ({"messages": [expected]}, REPLY)
    ]


def test_alpacas_input_system_and_history_are_part_of_the_prompt(read, capsys):
    row = {"instruction": "Add", "input": "1 2", "output": "3"}
    assert (
        read(row) == read(row, prompt="instruction", completion="output") == [({"prompt": "Add\n1 2"}, "3")]
    )
    assert read("instruction,input,output\nHi,, Yo\n", "data.csv") == [RAW]
    assert read({"instruction": "", "input": "Hi", "output": " Yo"}) == [RAW]
    messages = [{"role": "system", "content": "S"}, USER, REPLY, USER | {"content": "Add\n1 2"}]
    [example] = read(row | {"system": "S", "history": [["Hi", "Yo"]]})
    assert example == ({"messages": messages}, REPLY | {"content": "3"})
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("gold", "matches"),
    [({"a": 1.0, "b": None, "c": [{"d": None}]}, True), ({"a": 1, "b": 0, "c": [{}]}, False)],
)
def test_what_arrow_pads_a_gold_call_with_does_not_count(gold, matches):
    made = {"content": "", "tool_calls": [{"name": "f", "arguments_json": '{"a": 1, "c": [{}]}'}]}
    assert (
        answer_in(made) == answer_in({"tool_calls": [{"function": {"name": "f", "arguments": gold}}]})
    ) is matches


def test_csv_keeps_a_completions_leading_space_and_names_what_it_leaves(read, capsys):
    assert read("Title\n\nPrompt;Completion;source\nHi; Yo;web\n", "data.csv") == [RAW]
    assert "not used: 'source'" in capsys.readouterr().err
    assert read("q, a\nHi, Yo\n", "data.csv", True, prompt="q", completion="a") == [CHAT]
    assert "keeps leading ones only in quotes" in capsys.readouterr().err
    cell = json.dumps([USER, REPLY]).replace('"', '""')
    assert read(f'messages\n"{cell}"\n', "data.csv") == [CHAT]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"text": "Hi Yo"}, "line 1: a row needs messages, or prompt and completion, and this has 'text'"),
        ({"messages": [REPLY, USER]}, "has the role 'user', so there is no reply to hold out"),
        ({"messages": [REPLY]}, "no message comes before its reply"),
        ({"messages": [{"who": "human", "text": "Hi"}]}, "needs a role and a content, and one has 'who'"),
        ({"messages": [USER | {"role": "User"}, REPLY]}, r"line 1: messages\[0\].role must be one of"),
        ({"messages": [USER, REPLY | {"weight": 0}]}, "has weight 0"),
        ({"prompt": None, "completion": "Yo"}, "its prompt is empty"),
        ({"messages": str([USER, REPLY])}, "not valid JSON"),
        ({"prompt": "Hi", "completion": 1}, "completion must be text or a list of messages, not 1"),
        ({"prompt": "Hi", "completion": None}, "its completion is empty"),
        ('{"prompt": "Hi", "completion": "Yo"}\n{"prompt"\n', "line 2: not JSON"),
        ({"messages": [USER, REPLY], "images": ["a.png"]}, "line 1: cannot read the image 'a.png'"),
        ({"messages": [USER | {"content": "<image><image>"}, REPLY], "image": "a"}, "places for 2 images"),
        ({"messages": [USER, REPLY], "image": "https://example.com/a.png"}, "nothing is fetched"),
        ({"messages": [USER | {"content": [{"type": "audio"}]}, REPLY]}, "must be a text or an image"),
        ({"prompt": [USER], "chosen": [REPLY, USER, REPLY], "rejected": [REPLY]}, "differ before their last"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}, {"prompt": "a"}], "row 2: .* has no chosen"),
        ({"review": "Good", "label": 1}, "name that with --prompt-column"),
        ({"text": "Good", "label": None}, "its label is empty"),
        ("PAR1\x15", "Parquet"),
    ],
)
def test_a_bad_row_stops_the_run_with_its_cause(read, contents, cause):
    with pytest.raises(ValueError, match=cause):
        read(contents)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"completion": "answr"}, "no row has the --completion-column answr"),
        ({"label": "labl"}, "no row has the --label-column labl"),
        ({"pair": "answer"}, "give --label-column too"),
        ({"prompt": "answer", "completion": "answer"}, "both the prompt and its gold reply"),
    ],
)
def test_a_column_flag_that_cannot_be_meant_stops_the_run(read, columns, cause):
    with pytest.raises(ValueError, match=cause):
        read({"messages": [USER, REPLY], "answer": "Yo"}, **columns)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--metric", "mine.py"], "takes FILE.py:FUNCTION"),
        (["--metric", "other.py:f"], "there is no file other.py"),
        (["--metric", "mine.py:g"], "has no function g"),
        (["--metric", "mine.py:f"], "must take (reply, gold) or"),
        (["--metric", "mine.py:loss"], "already has the name loss"),
        (["--metric", "broken.py:f"], "broken.py:2: No module named 'absent'"),
        (["--rank-by", "accuracy"], "the figures are loss, exact-match"),
        (["--report", "data.jsonl"], "must end in .html"),
        (["--report", "absent/report.html"], "its folder is missing"),
    ],
)
def test_a_bad_flag_is_refused_before_any_model_loads(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "mine.py").write_text("def f(reply): return 1")
    (tmp_path / "broken.py").write_text("\nimport absent")
    result = evaluate(save(tmp_path / "data.jsonl", [{"messages": [USER, REPLY]}]), "--model", ".", *flags)
    assert (result.status, result.started) == (2, [])
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("1 / 0", r"ZeroDivisionError at .*mine.py:2"),
        ("None", "returned None"),
        ("float('nan')", "returned nan"),
    ],
)
def test_a_metric_that_gives_no_number_stops_the_run(tmp_path, monkeypatch, result, cause):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "mine.py").write_text(f"def f(reply, gold):\n    return {result}")
    [metric] = load_metrics([f"{tmp_path}/mine.py:f"])
    with pytest.raises(ValueError, match=f"--metric f, on line 7: .*{cause}"):
        metric.of(Measure(1, 1), {}, "line 7")


def test_the_intervals_hold_the_truth_19_times_in_20():
    draw, trials, held = random.Random(0), 600, [0, 0, 0, 0]
    for _ in range(trials):
        first, second, ours, theirs = [], [], [], []
        for _ in range(30):  # an example's difficulty is shared by its tokens, and by both models
            tokens, hardness, luck = draw.randint(1, 20), draw.gauss(2, 0.5), draw.random()
            first.append(Measure(tokens * hardness, tokens))
            ours.append(luck < 0.6)
            theirs.append(luck < 0.5 if draw.random() < 0.5 else draw.random() < 0.5)
            second.append(Measure(tokens * (hardness + draw.gauss(0.1, 0.1)), tokens))
        estimates = [intervals.loss(first), intervals.loss_difference(first, second)]
        estimates += [intervals.rate(ours), intervals.rate_difference(ours, theirs)]
        for index, (estimate, truth) in enumerate(zip(estimates, (2, -0.1, 0.6, 0.1), strict=True)):
            held[index] += estimate.low <= truth <= estimate.high
    assert [count / trials for count in held] == pytest.approx([0.95] * 4, abs=0.03)


def test_few_examples_give_students_interval_or_none():
    five = intervals.loss([Measure(loss, 1) for loss in (11, 12, 13, 14, 15)])
    assert five.high - five.value == pytest.approx(2.776 * 0.5**0.5, rel=0.005)
    assert not intervals.loss_difference([Measure(1, 1)], [Measure(9, 1)]).excludes_zero


def test_a_gold_in_json_with_a_role_is_text(read):
    gold = '{"role": "engineer", "name": "Ada"}'
    assert read([{"prompt": "Hi", "completion": gold}]) == [(RAW[0], gold)]


def test_alpacas_output_can_be_a_label(read):
    assert read([{"instruction": "Hi", "output": "greeting"}], label="output") == [("Hi", "greeting")]


def test_a_mix_of_chats_and_raw_text_is_noted(read, capsys):
    rows = [{"instruction": "Hi", "output": "Yo", "system": system} for system in ("", "Be brief")]
    for as_chat in (False, True):
        read(rows, as_chat=as_chat)
        assert ("give --chat" in capsys.readouterr().err) != as_chat
