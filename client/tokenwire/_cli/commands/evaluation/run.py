"""Runs `tokenwire eval`: chooses the models, measures them and prints the report."""

import argparse
import asyncio
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import tokenwire
from tokenwire._cli import failures, terminal
from tokenwire._cli.commands.evaluation.examples import DataColumns, read_examples
from tokenwire._cli.commands.evaluation.measuring import Measurer, Model, WeightsChangedError
from tokenwire._cli.commands.evaluation.report import build_report
from tokenwire._cli.commands.evaluation.view import report_lines
from tokenwire._cli.flags.rows import chosen_concurrency
from tokenwire._cli.rows.row import normal_name
from tokenwire._cli.terminal.json_output import write_json
from tokenwire._cli.terminal.progress import progress_bar
from tokenwire._options import BASE, SERVED

_MOST_NOTES = 10


def run_evaluation(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    columns = DataColumns(
        prompt=args.prompt_column and normal_name(args.prompt_column),
        completion=normal_name(args.completion_column or "completion"),
    )
    examples = read_examples(args.input, args.format, args.encoding, columns, args.chat)
    info = client.info()
    if info.task != "generate":
        raise ValueError(f"eval needs a model that generates text, and this one's task is to {info.task}")
    models = _chosen_models(info, args.adapter)
    concurrency = chosen_concurrency(args, info.limits.max_running)
    measurer = Measurer(args, info)
    try:
        with progress_bar() as progress:
            bar = progress.add_task("", total=len(models) * len(examples))
            asyncio.run(measurer.run(models, examples, concurrency, lambda: progress.advance(bar)))
    except WeightsChangedError as error:
        terminal.note(str(error))
        return failures.FAILED

    refused = measurer.refused
    for line in sorted(refused)[:_MOST_NOTES]:
        terminal.note(f"line {line}: {refused[line]}")
    if refused:
        terminal.note(f"{len(refused)} of {len(examples)} examples are left out, for every model")
    if not (examples := [example for example in examples if example.line not in refused]):
        return failures.FAILED
    measures = {model: [own[each.line] for each in examples] for model, own in measurer.measures.items()}
    report = build_report(examples, measures, refused, args.rank_by, args.show)
    if len({model.tokens for model in report.models}) > 1:
        terminal.note("the models' templates or tokenizers differ, so their losses are over different tokens")
    if args.json:
        write_json(report)
    else:
        terminal.write("".join(f"{line}\n" for line in report_lines(report)))
    return failures.FAILED if refused else 0


def _chosen_models(info: tokenwire.ModelInfo, patterns: Sequence[str]) -> list[Model]:
    """The base, the served model if that is an adapter, and the named adapters that the patterns choose."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in (*info.adapters, BASE, SERVED)):
            raise ValueError(
                f"--adapter {pattern}: the server has {', '.join(info.adapters) or 'no adapters'}"
            )
    models = [Model(SERVED if info.base_model else BASE, "", info.fingerprint)]
    if info.base_model and info.base_fingerprint:
        models.insert(0, Model(BASE, BASE, info.base_fingerprint))
    elif info.base_model:
        terminal.note("the base is left out, as the server does not offer it; see its --serve-base")
    names = [name for name in info.adapters if any(fnmatchcase(name, each) for each in patterns or ["*"])]
    # Sort by number, so that checkpoint-50 comes before checkpoint-100.
    names.sort(key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name))
    return models + [Model(name, name, info.adapter_fingerprints[name]) for name in names]
