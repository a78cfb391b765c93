"""`tokenwire generate`."""

import argparse

import tokenwire
from tokenwire import FinishReason, Summary
from tokenwire._cli import terminal
from tokenwire._cli.json_output import write_json
from tokenwire._cli.option_flags import add_option_arguments, read_options
from tokenwire._cli.prompt_input import add_input_arguments, read_input

HELP = "stream a reply to a prompt"

_LIMIT_NAMES = {
    FinishReason.MAX_TOKENS: "--max-new-tokens",
    FinishReason.CONTEXT_FULL: "the end of the model's context",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add_option_arguments(parser)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    if not args.json and (args.top_logprobs is not None or args.prompt_logprobs):
        raise ValueError("--top-logprobs and --prompt-logprobs need --json, which shows the logprobs")
    keywords = read_options(args) | read_input(client, args)
    summary: Summary | None
    if args.json:
        reply = client.generate(**keywords)
        write_json(reply)
        summary = reply.summary
    else:
        summary = _write_stream(client.stream(**keywords))
    if summary is not None:
        if summary.overridden:
            terminal.note(f"the server used its fixed value for {', '.join(summary.overridden)}")
        _warn_of_cuts(summary)
        terminal.note_if_watched(_summary_line(summary))
    return 0


def _write_stream(stream: "tokenwire.Stream") -> Summary | None:
    summary = None
    with stream, terminal.text_block() as write:
        for chunk in stream:
            write(chunk.text)
            summary = chunk.summary
    return summary


def _warn_of_cuts(summary: Summary) -> None:
    usage = summary.usage
    if usage.truncated_prompt_tokens:
        whole = usage.prompt_tokens + usage.truncated_prompt_tokens
        terminal.note(f"the prompt was truncated from {whole} tokens to {usage.prompt_tokens}")
    if limit := _LIMIT_NAMES.get(summary.finish_reason):
        terminal.note(f"the reply was cut at token {usage.completion_tokens} by {limit}")


def _summary_line(summary: Summary) -> str:
    usage, timings = summary.usage, summary.timings
    parts = [
        f"finished with {summary.finish_reason}",
        f"{usage.prompt_tokens} prompt + {usage.completion_tokens} new tokens",
        f"first after {timings.first_token_seconds:.2f} s",
    ]
    # Counted from the first token, so that the queue and the prompt's length do not blur the rate.
    seconds = timings.total_seconds - timings.first_token_seconds
    if usage.completion_tokens > 1 and seconds > 0:
        parts.append(f"{(usage.completion_tokens - 1) / seconds:.1f} tokens/s")
    return ", ".join([*parts, f"seed {summary.seed}"])
