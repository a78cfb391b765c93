"""Runs `tokenwire eval`: reads the examples, measures each model in turn and gives the report."""

import argparse
import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import tokenwire
from tokenwire._cli import failures, terminal
from tokenwire._cli.commands.evaluation import measure as figures
from tokenwire._cli.commands.evaluation.calls import ModelError
from tokenwire._cli.commands.evaluation.held_out import Example, Labelled
from tokenwire._cli.commands.evaluation.measure import Measure
from tokenwire._cli.commands.evaluation.measuring import measure_model
from tokenwire._cli.commands.evaluation.metrics import Metric, load_metrics
from tokenwire._cli.commands.evaluation.models import Model, served_models
from tokenwire._cli.commands.evaluation.page.document import write_page
from tokenwire._cli.commands.evaluation.reading import read_held_out
from tokenwire._cli.commands.evaluation.report import Measured, build_report, spelled
from tokenwire._cli.commands.evaluation.view import report_lines
from tokenwire._cli.terminal.json_output import write_json
from tokenwire._cli.terminal.progress import progress_bar
from tokenwire._options import BASE

_MOST_NOTES = 10


def run_evaluation(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    if args.report:
        _check_page_path(args.report)
    examples = read_held_out(args)
    metrics = load_metrics(args.metric)
    rank_by = _ranking_figure(args, examples[0], metrics)
    evaluation = _Evaluation(examples, metrics)
    with closing(served_models(client, args, evaluation.fail)) as served:
        for model in served:
            evaluation.add(model)

    refused = evaluation.refused
    for line in sorted(refused)[:_MOST_NOTES]:
        terminal.note(f"{examples[0].unit} {line}: {refused[line]}")
    if refused:
        terminal.note(f"{len(refused)} of {len(examples)} examples are left out, for every model")
    examples = [example for example in examples if example.line not in refused]
    if not (examples and (models := evaluation.measured(examples))):
        return failures.FAILED
    if is_missing := rank_by != figures.LOSS and not any(model.values(rank_by) for model in models):
        terminal.note(f"no model has the figure {spelled(rank_by)}, so the loss ranks them")
        rank_by = figures.LOSS
    report = build_report(examples, models, refused, evaluation.failed, rank_by, args.show)
    if len({model.tokens for model in report.models}) > 1:
        terminal.note("the models' templates or tokenizers differ, so their losses are over different tokens")
    try:
        if args.report:
            write_page(args.report, report, "stdin" if args.input == "-" else Path(args.input).name)
    finally:  # a full disk must not cost the results of a long run
        if args.json:
            write_json(report.as_json())
        else:
            terminal.write("".join(f"{line}\n" for line in report_lines(report)))
    return failures.FAILED if refused or evaluation.failed or is_missing else 0


def _check_page_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--report {path}: the page's name must end in .html")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--report {path}: its folder is missing, or it cannot be written")


def _ranking_figure(args: argparse.Namespace, example: Example, metrics: Sequence[Metric]) -> str:
    """The figure that --rank-by names, or else the first that such examples have."""
    if isinstance(example, Labelled):
        names = [figures.LOSS, figures.ACCURACY]
    elif example.rejected is not None:  # DPO often raises the chosen reply's loss
        names = [figures.PREFERENCE_ACCURACY, figures.REWARD_ACCURACY, figures.LOSS]
    else:
        names = [figures.LOSS] if args.loss_only else [figures.LOSS, figures.EXACT_MATCH]
    names += [metric.name for metric in metrics]
    if (wanted := (args.rank_by or names[0]).replace("-", "_")) not in names:
        choices = ", ".join(spelled(name, "-") for name in names)
        raise ValueError(f"--rank-by {args.rank_by}: with these rows and flags, the figures are {choices}")
    return wanted


class _Evaluation:
    """The measures so far, and the cause for each line and each model that has none."""

    def __init__(self, examples: Sequence[Example], metrics: Sequence[Metric]) -> None:
        self._examples, self._metrics, self._note_once = examples, metrics, cache(terminal.note)
        self._measures: dict[str, Mapping[int, Measure]] = {}
        self._fingerprints: dict[str, str] = {}
        self.refused: dict[int, str] = {}
        self.failed: dict[str, str] = {}

    def fail(self, name: str, cause: str) -> None:
        terminal.note(f"{name} is left out: {cause}")
        self.failed[name] = cause

    def add(self, model: Model) -> None:
        twin = next(
            (name for name, seen in self._fingerprints.items() if seen == model.fingerprint != ""), None
        )
        try:
            self._measures[model.name] = self._measures[twin] if twin else self._measure(model)
        except ModelError as error:
            self.fail(model.name, str(error))
        else:
            self._fingerprints[model.name] = model.fingerprint

    def _measure(self, model: Model) -> Mapping[int, Measure]:
        refused = dict(self.refused)  # a model that fails takes no example from the others
        with progress_bar() as progress:
            advance = partial(progress.advance, progress.add_task("", total=len(self._examples)))
            measures = asyncio.run(measure_model(model, self._examples, refused, self._note_once, advance))
        base = self._measures.get(BASE)
        for example in self._examples:
            if not (measure := measures.get(example.line)):
                continue
            if base and figures.PREFERENCE_ACCURACY in measure.figures and model.info.task == "generate":
                measure.figures[figures.REWARD_ACCURACY] = measure.margin > base[example.line].margin
            # Outside the event loop, so that a metric may run one of its own.
            for metric in self._metrics:
                place = f"{example.place} for {model.name}"
                measure.figures[metric.name] = metric.of(measure, example.row.saved, place)
        self.refused = refused
        return measures

    def measured(self, examples: Sequence[Example]) -> list[Measured]:
        return [
            Measured(name, self._fingerprints[name], [measures[example.line] for example in examples])
            for name, measures in self._measures.items()
        ]
