"""`tokenwire tokenize`: prints a prompt's token ids and rendered text."""

import argparse

import tokenwire
from tokenwire._cli import terminal
from tokenwire._cli.flags.options import add_option_arguments, read_options
from tokenwire._cli.flags.prompt import add_input_arguments, read_input
from tokenwire._cli.terminal.json_output import write_json

HELP = "show the token ids and the text that the model would be given"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--adapter", metavar="NAME", help="use this adapter's chat template")
    parser.add_argument(
        "--add-special-tokens",
        action=argparse.BooleanOptionalAction,
        help="put the start token and the server's prompt template around a --raw prompt",
    )
    add_option_arguments(parser, ["thinking", "reasoning_effort", "chat_template_kwargs"])


def run(client: "tokenwire.Client", args: argparse.Namespace) -> int:
    options = read_options(args) | {"add_special_tokens": args.add_special_tokens}
    tokens = client.tokenize(**options, **read_input(client, args))
    if args.json:
        write_json(tokens)
    else:
        with terminal.text_block() as write:
            write(" ".join(map(str, tokens.token_ids)) + "\n" + tokens.rendered_prompt)
    terminal.note_if_watched(f"{len(tokens.token_ids)} tokens")
    return 0
