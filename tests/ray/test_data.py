"""`Generator` gives the results of `tokenwire batch`, on any number of nodes."""

import json
from pathlib import Path

import psutil
import pytest
import ray

import tokenwire
from tests.support.processes import BIN, run
from tokenwire.ray import Generator

ROWS = 10_000
OPTIONS = {"max_new_tokens": 8, "top_logprobs": 0, "temperature": 1}


def answered(rows, model, actors=1, batch_format="pyarrow", **keywords):
    data = ray.data.from_items(rows, override_num_blocks=-(-len(rows) // 100))
    return data.map_batches(
        Generator,
        fn_constructor_kwargs={"model": str(model), **keywords},
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
        batch_size=100,
        batch_format=batch_format,
    )


def bits(logprobs):
    return [(entry["token_id"], entry["logprob"]) for entry in logprobs]


@pytest.mark.parametrize("batch_format", ["pyarrow", "numpy"])
def test_rows_and_results_are_those_of_batch(nodes, checkpoints, tmp_path, batch_format):
    chat = [{"role": "user", "content": "Hi"}]
    given = [
        {"prompt": "Once", "note": "a"},
        {"messages": chat, "max_new_tokens": 3},
        {"prompt": "Too hot", "temperature": -1.0},
        {"prompt": " "},
        {"prompt": "Whose?", "adapter": "nobody"},
    ]
    blank = dict.fromkeys(name for row in given for name in row)
    rows = [blank | row | {"id": line} for line, row in enumerate(given, 1)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [
        "--keep=*",
        "--seed=5",
        *(f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()),
    ]
    run(
        BIN / "tokenwire",
        "batch",
        "in.jsonl",
        "-o",
        "out",
        "--model",
        checkpoints["llama"],
        *flags,
        cwd=tmp_path,
    )
    expected = [*map(json.loads, (tmp_path / "out").read_text().splitlines())]
    results = answered(rows, checkpoints["llama"], 1, batch_format, seed=5, **OPTIONS).take_all()

    assert [row["error_code"] for row in results] == ["", "", "INVALID_ARGUMENT", "BAD_ROW", "NOT_FOUND"]
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.keys() == theirs.keys() - {"line", "tokenwire_batch"}
        for each in (ours, theirs):
            each["summary"] = each["summary"] and each["summary"] | {"request_id": "", "timings": None}
        assert ours == {name: theirs[name] for name in ours}


def test_a_row_that_would_mislead_is_an_error(nodes, checkpoints):
    answered_chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    results = answered(
        [{"messages": answered_chat}, {"messages": answered_chat[:1]}], checkpoints["llama"], seed=1
    )
    first, second = (row["error"] for row in results.take_all())
    assert ("give hold_out" in first, "needs an id" in second) == (True, True)


def servers():
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if "tokenwire_server.engine_main" in (each.info["cmdline"] or ())]


@pytest.mark.timeout(900)
def test_two_nodes_give_the_bits_of_one_server_and_lose_no_row_when_one_is_killed(nodes, checkpoints):
    rows = [{"id": number, "prompt": f"Row {number}", "seed": number} for number in range(ROWS)]
    with tokenwire.serve(checkpoints["llama"]) as client:
        replies = client.generate_many(
            [{"prompt": row["prompt"], "seed": row["seed"]} for row in rows], **OPTIONS
        )
    expected = {
        n: [(each.token_id, each.logprob) for each in reply.logprobs] for n, reply in enumerate(replies)
    }

    results = []
    with nodes.second_node() as node:
        for row in answered(rows, checkpoints["llama"], 2, raw=True, **OPTIONS).iter_rows():
            results.append(row)
            if len(results) == ROWS // 2:
                assert len({Path(f"/proc/{each.pid}/ns/net").readlink() for each in servers()}) == 2
                node.kill()
    assert len(results) == ROWS
    assert {row["id"]: bits(row["logprobs"]) for row in results} == expected


def test_an_expected_reply_is_kept_unasked(nodes, checkpoints):
    rows = [{"prompt": "Hi", "completion": "Hello", "cache_salt": "secret"}]
    (row,) = answered(rows, checkpoints["llama"], keep=[], **OPTIONS).iter_rows()
    assert (row["kept"], row["error"]) == ({"completion": "Hello"}, "")


def test_a_server_that_dies_is_replaced_and_held_out_replies_are_kept(nodes, checkpoints):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"id": n, "messages": [*chat, {"role": "assistant", "content": str(n)}]} for n in range(2000)]
    results = []
    for row in answered(rows, checkpoints["llama"], hold_out=True, keep=[], **OPTIONS).iter_rows():
        if not results:
            (server,) = servers()
            server.kill()
        results.append((row["id"], json.loads(row["held_out_json"])["content"], row["error"]))
    assert sorted(results) == [(n, str(n), "") for n in range(len(rows))]
