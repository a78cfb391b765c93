"""What a JSON Schema costs at 8 streams, and how many replies at a high temperature end and are valid."""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Any

import jsonschema

import tokenwire
from benchmarks.harness.results import Results, markdown
from benchmarks.harness.systems import Burst, grpc_burst, tokenwire_server
from benchmarks.harness.workload import measure, workload_parser
from benchmarks.schemas import CASES, CATALOGUE, chat_about

_STREAMS = 8
_SAMPLES = 200
_TOKEN_LIMIT = 2048
_PICKS: dict[str, dict[str, Any]] = {"greedy": {}, "sampled": {"temperature": 0.7}}


def hot_samples(
    client: tokenwire.Client, seeds: range, token_limit: int
) -> list[tuple[str, tokenwire.Reply]]:
    """Seeded replies at temperature 1.5, each with the name of its case."""

    def sample(seed: int, name: str) -> tuple[str, tokenwire.Reply]:
        subject, schema = CASES[name]
        return name, client.generate(
            messages=chat_about(subject),
            json_schema=schema,
            temperature=1.5,
            seed=seed,
            max_new_tokens=token_limit,
        )

    with ThreadPoolExecutor(2 * _STREAMS) as pool:
        return list(pool.map(sample, seeds, cycle(CASES)))


def is_valid(name: str, text: str) -> bool:
    validator = jsonschema.Draft202012Validator(CASES[name][1], format_checker=jsonschema.FormatChecker())
    try:
        return bool(validator.is_valid(json.loads(text)))
    except json.JSONDecodeError:
        return False


def _validity(client: tokenwire.Client) -> str:
    samples = hot_samples(client, range(_SAMPLES), _TOKEN_LIMIT)
    rows = [["temperature 1.5", "samples", f"ended within {_TOKEN_LIMIT} tokens", "valid", "most tokens"]]
    for row in (*CASES, "all"):
        replies = [(name, reply) for name, reply in samples if row in (name, "all")]
        ended = [(name, reply) for name, reply in replies if reply.summary.finish_reason == "eos"]
        valid = sum(is_valid(name, reply.text) for name, reply in ended)
        longest = max(len(reply.token_ids) for _, reply in replies)
        rows.append([row, *map(str, (len(replies), len(ended), valid, longest))])
    return markdown(rows)


def _ending_with(question: list[int], burst: Burst) -> Burst:
    """After random tokens alone a model stays inside one string, where masks cost least."""
    return lambda prompts, new_tokens: burst([p[len(question) :] + question for p in prompts], new_tokens)


def _cost(client: tokenwire.Client, address: str, options: argparse.Namespace) -> Iterator[Results | str]:
    subject, schema = CATALOGUE
    question = list(client.tokenize(messages=chat_about(subject)).token_ids)
    turns = argparse.Namespace(**vars(options) | {"streams": [_STREAMS], "rounds": 5 * options.rounds})
    results, costs = Results("tokens/s"), []
    for name, picks in _PICKS.items():
        free, held = name, f"{name} with a schema"
        bursts = {
            free: grpc_burst(address, **picks),
            held: grpc_burst(address, **picks, json_schema=schema, ignore_eos=False),
        }
        measure({row: _ending_with(question, burst) for row, burst in bursts.items()}, turns, results)
        (column,) = results.columns
        costs.append(f"{1 - results.paired_ratio((held, column), (free, column)):.1%} ({name})")
    yield from (results, f"A schema costs {' and '.join(costs)} of the throughput.")


def report(options: argparse.Namespace, only: str | None = None) -> Iterator[Results | str]:
    # Drafts would favour whichever side repeats itself more.
    with tokenwire_server(options.model, "--speculation", "off") as ours, tokenwire.Client(ours.address) as c:
        if only != "validity":
            yield from _cost(c, ours.address, options)
        if only != "cost":
            yield _validity(c)


def main() -> None:
    parser = workload_parser(__doc__, streams=None)
    parser.add_argument("--only", choices=("cost", "validity"))
    options = parser.parse_args()
    for item in report(options, options.only):
        print(item.table() if isinstance(item, Results) else item, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
