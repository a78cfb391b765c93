"""How `tokenwire eval` reads its file, and whether its intervals hold what they claim to."""

import json
import random

import pytest

from tokenwire._cli.commands.evaluation import intervals
from tokenwire._cli.commands.evaluation.examples import DataColumns, read_examples
from tokenwire._cli.commands.evaluation.measuring import Measure, equals

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
RAW, CHAT = ({"prompt": "Hi"}, " Yo"), ({"messages": [USER]}, REPLY)


@pytest.fixture
def read(tmp_path):
    def read_text(contents, name="data.jsonl", as_chat=False, **columns):
        (tmp_path / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
        examples = read_examples(str(tmp_path / name), None, None, DataColumns(**columns), as_chat)
        return [(example.keywords, example.gold) for example in examples]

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
    assert equals(made, {"tool_calls": [{"function": {"name": "f", "arguments": gold}}]}, []) is matches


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
        ({"messages": [USER, REPLY], "images": ["a.png"]}, "line 1: eval reads only text"),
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
        ({"prompt": "answer", "completion": "answer"}, "both the prompt and its gold reply"),
    ],
)
def test_a_column_flag_that_cannot_be_meant_stops_the_run(read, columns, cause):
    with pytest.raises(ValueError, match=cause):
        read({"messages": [USER, REPLY], "answer": "Yo"}, **columns)


def test_the_intervals_hold_the_truth_19_times_in_20():
    draw, trials, held = random.Random(0), 600, [0, 0, 0, 0]
    for _ in range(trials):
        first, second = [], []
        for _ in range(30):  # an example's difficulty is shared by its tokens, and by both models
            tokens, hardness, luck = draw.randint(1, 20), draw.gauss(2, 0.5), draw.random()
            first.append(Measure(tokens * hardness, tokens, "", luck < 0.6))
            matches = luck < 0.5 if draw.random() < 0.5 else draw.random() < 0.5
            second.append(Measure(tokens * (hardness + draw.gauss(0.1, 0.1)), tokens, "", matches))
        estimates = [intervals.loss(first), intervals.loss_difference(first, second)]
        estimates += [intervals.match_rate(first), intervals.match_difference(first, second)]
        for index, (estimate, truth) in enumerate(zip(estimates, (2, -0.1, 0.6, 0.1), strict=True)):
            held[index] += estimate.low <= truth <= estimate.high
    assert [count / trials for count in held] == pytest.approx([0.95] * 4, abs=0.03)


def test_few_examples_give_students_interval_or_none():
    five = intervals.loss([Measure(loss, 1) for loss in (11, 12, 13, 14, 15)])
    assert five.high - five.value == pytest.approx(2.776 * 0.5**0.5, rel=0.005)
    assert not intervals.loss_difference([Measure(1, 1)], [Measure(9, 1)]).excludes_zero
