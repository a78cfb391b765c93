"""`tokenwire generate`."""

import argparse

import tokenwire
from tokenwire import Reply, Summary
from tokenwire._cli import terminal
from tokenwire._cli.json_output import write_json
from tokenwire._cli.option_flags import add_option_arguments, read_options
from tokenwire._cli.prompt_input import add_input_arguments, read_input
from tokenwire._cli.summary_notes import note_summary

HELP = "stream a reply to a prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add_option_arguments(parser)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    if not args.json and (args.top_logprobs is not None or args.prompt_logprobs):
        raise ValueError("--top-logprobs and --prompt-logprobs need --json, which shows the logprobs")
    keywords = read_options(args) | read_input(client, args)
    summary: Summary | None
    try:
        result = client.generate(**keywords) if args.json else client.stream(**keywords)
    except TypeError as error:  # flags that cannot go together, or JSON of the wrong shape
        raise ValueError(error) from None
    if isinstance(result, Reply):
        write_json(result)
        summary = result.summary
    else:
        summary = _write_stream(result)
    if summary is not None:
        note_summary(summary)
    return 0


def _write_stream(stream: "tokenwire.Stream") -> Summary | None:
    summary = None
    with stream, terminal.text_block() as write:
        for chunk in stream:
            write(chunk.text)
            summary = chunk.summary
    return summary
