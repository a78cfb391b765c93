"""`tokenwire generate`: streams the reply to one prompt."""

import argparse

import tokenwire
from tokenwire import Summary
from tokenwire._cli import terminal
from tokenwire._cli.flags.options import add_option_arguments, check_usable, read_options
from tokenwire._cli.flags.prompt import add_input_arguments, read_input
from tokenwire._cli.terminal.json_output import write_json
from tokenwire._cli.terminal.reply_view import reply_view
from tokenwire._cli.terminal.summary_notes import note_summary

HELP = "stream a reply to a prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add_option_arguments(parser)


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    check_usable(args)
    keywords = read_options(args) | read_input(client, args)
    summary: Summary | None
    if args.json:
        reply = client.generate(**keywords)
        write_json(reply)
        summary = reply.summary
    else:
        summary = _write_stream(client.stream(**keywords))
    if summary is not None:
        note_summary(summary)
    return 0


def _write_stream(stream: "tokenwire.Stream") -> Summary | None:
    summary = None
    with stream, reply_view(terminal.text_block) as show:
        for chunk in stream:
            show(chunk)
            summary = chunk.summary
    return summary
