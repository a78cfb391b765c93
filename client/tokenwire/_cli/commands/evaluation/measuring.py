"""Measures one model on all the examples, several at a time."""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import tokenwire
from tokenwire._cli.commands.evaluation.calls import Calls, ModelError
from tokenwire._cli.commands.evaluation.classifying import LabelMeasurer, measure_rewards
from tokenwire._cli.commands.evaluation.generating import measure_reply
from tokenwire._cli.commands.evaluation.held_out import Answered, Example, Labelled, in_users_words
from tokenwire._cli.commands.evaluation.measure import Measure
from tokenwire._cli.commands.evaluation.models import Model
from tokenwire._cli.flags.rows import chosen_concurrency
from tokenwire._many.ordered import run_in_order


async def measure_model(
    model: Model,
    examples: Sequence[Example],
    refused: dict[int, str],
    note: Callable[[str], None],
    advance: Callable[[], None],
) -> dict[int, Measure]:
    """The measures by line. Skips the lines in `refused`, and adds those that the model refuses."""
    measures: dict[int, Measure] = {}

    async def take(example: Example) -> None:
        try:
            if example.line not in refused:
                measures[example.line] = found = await measure(example)
                if not math.isfinite(found.loss_sum):
                    raise ModelError(f"its loss on {example.place} is {found.loss_sum}")
        except tokenwire.InvalidRequestError as error:
            refused[example.line] = f"{model.name}: {in_users_words(error.message)}"
        except tokenwire.InternalError as error:
            raise ModelError(f"{example.place}: {error.message}") from None
        advance()

    async with tokenwire.AsyncClient(model.args.address, **model.args.client_settings) as client:
        measure = _measurer(Calls(client, model, note), examples)
        concurrency = chosen_concurrency(model.args, model.info.limits.max_running)
        await run_in_order(examples, take, concurrency, lambda _: None)
    return measures


def _measurer(calls: Calls, examples: Sequence[Example]) -> Callable[[Any], Awaitable[Measure]]:
    args, task = calls.model.args, calls.model.info.task
    if args.truncation and task != "classify":
        raise ValueError("--truncation is for a classifier")
    match task, examples[0]:
        case "generate", Answered():
            return partial(measure_reply, calls)
        case "generate", _:
            raise ValueError("the rows have labels and the model generates text; see --completion-column")
        case "classify", Labelled():
            return LabelMeasurer(
                calls, [each.label for each in examples if isinstance(each, Labelled)]
            ).measure
        case "classify", Answered(rejected=None):
            raise ValueError(
                "the model is a classifier, so give --label-column, or chosen and rejected replies"
            )
        case "classify", _:
            if args.metric or args.max_new_tokens:
                raise ValueError("a reward model writes no reply for --metric or --max-new-tokens")
            return partial(measure_rewards, calls)
    raise ValueError(f"eval needs a model that generates or classifies, and this one's task is to {task}")
