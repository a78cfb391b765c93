"""The generation flags: one for each key of GenerateOptions."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from tokenwire._cli.terminal.text_input import whole_text
from tokenwire._options import GenerateOptions, TruncationName


def _token_bias(text: str) -> tuple[int, float]:
    token_id, _, bias = text.partition("=")
    try:
        return int(token_id), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ID=BIAS, such as 42=-1.5, not {text!r}") from None


def _text_or_file(text: str) -> str:
    if not text.startswith("@"):
        return text
    try:
        return whole_text(Path(text[1:]).expanduser().read_bytes())
    except UnicodeError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text[1:]!r}: {error}; save it as UTF-8") from None
    except (OSError, RuntimeError) as error:  # the second is for an unknown ~user
        raise argparse.ArgumentTypeError(f"cannot read {text[1:]!r}: {error}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for name, value in pairs:
        if name in unique:
            raise ValueError(f"the key {name!r} appears twice")
        unique[name] = value
    return unique


def _json_or_file(text: str) -> object:
    try:
        value = json.loads(_text_or_file(text), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        hint = "" if text.startswith("@") else "; for a file, write @FILE"
        raise argparse.ArgumentTypeError(f"not valid JSON ({error}){hint}") from None
    if not isinstance(value, dict | list):  # null would look like a flag that was left out
        raise argparse.ArgumentTypeError("expected a JSON object or list")
    return value


_INTEGER = {"type": int, "metavar": "N"}
_NUMBER = {"type": float, "metavar": "X"}
_TEXT = {"metavar": "TEXT"}
# A switch has --x and --no-x, because a deployment may have either value as its default.
_SWITCH = {"action": argparse.BooleanOptionalAction}

_FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    "max_new_tokens": (_INTEGER, "the most tokens to generate"),
    "min_new_tokens": (_INTEGER, "the fewest tokens before an end token may be picked"),
    "max_reasoning_tokens": (_INTEGER, "close the thinking after N tokens, so that the answer still comes"),
    "temperature": (_NUMBER, "divides the logits; 0 is greedy"),
    "top_k": (_INTEGER, "keep the N likeliest tokens; 0 keeps all"),
    "top_p": (_NUMBER, "keep the likeliest tokens whose probabilities add up to X"),
    "min_p": (_NUMBER, "drop tokens less likely than this share of the best one"),
    "typical_p": (_NUMBER, "keep the most typical tokens whose probabilities add up to X; 1 keeps all"),
    "repetition_penalty": (_NUMBER, "above 1, makes tokens of the prompt and the reply less likely"),
    "presence_penalty": (_NUMBER, "subtracted from the logit of each token that the reply holds"),
    "frequency_penalty": (_NUMBER, "subtracted from a logit for each time that the reply holds the token"),
    "seed": (_INTEGER, "seeds the request's random stream"),
    "ignore_eos": (_SWITCH, "carry on past the model's end tokens"),
    "logit_bias": (
        {"action": "append", "type": _token_bias, "metavar": "ID=BIAS"},
        "add BIAS to a token's logit; repeatable",
    ),
    "stop": ({"action": "append", "metavar": "TEXT"}, "end the reply before this text; repeatable"),
    "stop_token_ids": (
        {"action": "append", "type": int, "metavar": "ID"},
        "end the reply at this token; repeatable",
    ),
    "no_repeat_ngram_size": (_INTEGER, "no run of N tokens may occur twice; 0 allows any"),
    "num_beams": (_INTEGER, "search with N beams; needs a server on the generate backend"),
    "length_penalty": (_NUMBER, "in beam search, more favours longer replies"),
    "early_stopping": (_SWITCH, "end a beam search as soon as it has a whole reply for each beam"),
    "top_logprobs": (_INTEGER, "give each token's logprob and the N likeliest tokens; needs --json"),
    "prompt_logprobs": (_SWITCH, "give the logprob of each prompt token; needs --json"),
    "processed_logprobs": (_SWITCH, "give logprobs after penalties, temperature and filters; needs --json"),
    "echo_prompt": (_SWITCH, "start the text with the prompt as the model saw it"),
    "skip_special_tokens": (_SWITCH, "leave special tokens out of the text"),
    "separate_reasoning": (_SWITCH, "keep the model's thinking apart from the text"),
    "truncation": ({"choices": get_args(TruncationName)}, "what to do with a prompt that is too long"),
    "max_prompt_tokens": (_INTEGER, "cut the prompt to at most this many tokens"),
    "prompt_only": (_SWITCH, "run the prompt and generate nothing, to score it or to cache it"),
    "return_prompt_token_ids": (_SWITCH, "give the prompt's token ids; needs --json"),
    "request_id": (_TEXT, "names the request in the server's log"),
    "cache_salt": (_TEXT, "share cached prefixes only with requests that have this salt"),
    "adapter": ({"metavar": "NAME"}, "answer with this adapter, not the served model"),
    "json_schema": ({"type": _json_or_file, "metavar": "JSON|@FILE"}, "reply with JSON of this schema"),
    "regex": ({"metavar": "PATTERN"}, "reply with text that matches in full"),
    "choices": ({"action": "append", "metavar": "TEXT"}, "reply with one of these texts; repeatable"),
    "lark_grammar": (
        {"type": _text_or_file, "metavar": "LARK|@FILE"},
        "reply with a sentence of this grammar",
    ),
    "tools": ({"type": _json_or_file, "metavar": "JSON|@FILE"}, "a list of tools that the model may call"),
    "tool_choice": ({"metavar": "CHOICE"}, "auto, none, required, or the name of a tool"),
    "parallel_tool_calls": (_SWITCH, "allow several calls in one reply"),
    "thinking": (_SWITCH, "switch the model's thinking on or off"),
    "reasoning_effort": ({"metavar": "LEVEL"}, "how hard to think, such as low or high; none is off"),
    "chat_template_kwargs": (
        {"type": _json_or_file, "metavar": "JSON|@FILE"},
        "an object of more variables for the chat template",
    ),
    "continue_final_message": (_SWITCH, "go on from the assistant message that ends a batch row's messages"),
}


def add_option_arguments(parser: argparse.ArgumentParser, names: Iterable[str] = _FLAGS) -> None:
    group = parser.add_argument_group(
        "generation", "A flag that is left out takes the server's default; see `tokenwire info`."
    )
    for name in names:
        kind, help_text = _FLAGS[name]
        group.add_argument("--" + name.replace("_", "-"), help=help_text, **kind)


def read_options(args: argparse.Namespace) -> dict[str, Any]:
    """The validated keywords for a call. A flag that was left out is None."""
    options = {name: getattr(args, name) for name in GenerateOptions.__annotations__ if name in args}
    if options.get("logit_bias") is not None:
        options["logit_bias"] = dict(args.logit_bias)
        if len(options["logit_bias"]) < len(args.logit_bias):
            raise ValueError("--logit-bias names the same token twice")
    # Imported here because protobuf is slow to load.
    from tokenwire._wire.requests import generate_request

    try:  # validate now, not after a turn is typed or once for each row
        generate_request(None, [], None, options)
    except TypeError as error:  # flags that cannot go together, or JSON of the wrong shape
        raise ValueError(error) from None
    return options


def check_usable(args: argparse.Namespace) -> None:
    """Rejects the flags that `generate` and `chat` cannot honour: without --json they print just the text."""
    if args.continue_final_message:
        raise ValueError(
            "--continue-final-message needs messages that end with the assistant's; give them in a row of "
            "`tokenwire batch`"
        )
    if args.json:
        return
    if args.top_logprobs is not None or args.prompt_logprobs:
        raise ValueError("--top-logprobs and --prompt-logprobs need --json, which shows the logprobs")
    if args.processed_logprobs:
        raise ValueError("--processed-logprobs needs --json, which shows the logprobs")
    if args.return_prompt_token_ids:
        raise ValueError("--return-prompt-token-ids needs --json, which shows the ids")
    if args.tools is not None:
        raise ValueError("--tools needs --json, which shows the calls")
