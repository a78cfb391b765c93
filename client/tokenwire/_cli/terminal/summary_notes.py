"""The warnings and the summary line that go to stderr after a reply."""

from collections.abc import Sequence

from tokenwire import FinishReason, Summary
from tokenwire._cli import terminal

_LIMIT_NAMES = {
    FinishReason.MAX_TOKENS: "--max-new-tokens",
    FinishReason.CONTEXT_FULL: "the end of the model's context",
}


def note_summary(summary: Summary) -> None:
    if summary.overridden:
        terminal.note(overridden_note(summary.overridden))
    _warn_of_cuts(summary)
    terminal.note_if_watched(_summary_line(summary))


def overridden_note(names: Sequence[str]) -> str:
    limit = " (lowered to max_new_tokens, if that is less)"
    described = (name + limit if name == "sampling.min_new_tokens" else name for name in names)
    return f"the server used its fixed value for {', '.join(described)}"


def _warn_of_cuts(summary: Summary) -> None:
    usage = summary.usage
    if usage.truncated_prompt_tokens:
        whole = usage.prompt_tokens + usage.truncated_prompt_tokens
        terminal.note(f"the prompt was truncated from {whole} tokens to {usage.prompt_tokens}")
    if limit := _LIMIT_NAMES.get(summary.finish_reason):
        thinking = 0 < usage.completion_tokens == usage.reasoning_tokens
        advice = ", before its answer; --max-reasoning-tokens leaves room for one" if thinking else ""
        terminal.note(f"the reply was cut at token {usage.completion_tokens} by {limit}{advice}")


def _summary_line(summary: Summary) -> str:
    usage, timings = summary.usage, summary.timings
    reasoning = f" ({usage.reasoning_tokens} of reasoning)" if usage.reasoning_tokens else ""
    parts = [
        f"finished with {summary.finish_reason}",
        f"{usage.prompt_tokens} prompt + {usage.completion_tokens} new tokens{reasoning}",
        f"first after {timings.first_token_seconds:.2f} s",
    ]
    # The rate counts from the first token, so that the queue and the prompt's length do not blur it.
    seconds = timings.total_seconds - timings.first_token_seconds
    if usage.completion_tokens > 1 and seconds > 0:
        parts.append(f"{(usage.completion_tokens - 1) / seconds:.1f} tokens/s")
    return ", ".join([*parts, f"seed {summary.seed}"])
