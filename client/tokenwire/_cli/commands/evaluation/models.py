"""The models that `tokenwire eval` compares: those of a running server, or a Trainer's checkpoints."""

import argparse
import json
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import tokenwire
from tokenwire._cli import terminal
from tokenwire._cli.connection import open_client
from tokenwire._options import BASE, SERVED

_CHECKPOINT = re.compile("checkpoint-([0-9]+)")
_WEIGHT_FILES = ("*.safetensors", "*_model*.bin")
_LOADED = "checkpoint"  # the name that each adapter of a run takes in turn


@dataclass(frozen=True)
class Model:
    name: str
    adapter: str  # what a request asks for it by
    fingerprint: str
    info: tokenwire.ModelInfo  # of its server
    args: argparse.Namespace  # the command's, with that server's address and keys


def step_of(name: str) -> int | None:
    match = _CHECKPOINT.fullmatch(name.rpartition("/")[2])
    return int(match[1]) if match else None


def served_models(
    client: "tokenwire.Client", args: argparse.Namespace, fail: Callable[[str, str], None]
) -> Generator[Model]:
    """Each model can be called until the next is taken. `fail` gets one that cannot load, and why."""
    if args.model is None:
        yield from _offered(client, args)
    elif (sources := _checkpoints(args.model)) or args.base:
        yield from _in_turn(_chosen(sources or [args.model], args.adapter), args, fail)
    else:
        args.server_settings = {"serve_base": True}
        yield from _offered(client, args)


def _offered(client: "tokenwire.Client", args: argparse.Namespace) -> Iterator[Model]:
    """The base, the served model if that is an adapter, and the named adapters that the patterns choose."""
    info = client.info()
    for pattern in args.adapter:
        if not any(fnmatchcase(name, pattern) for name in (*info.adapters, BASE, SERVED)):
            raise ValueError(
                f"--adapter {pattern}: the server has {', '.join(info.adapters) or 'no adapters'}"
            )
    yield from _base_under(info, args)
    yield Model(SERVED if info.base_model else BASE, "", info.fingerprint, info, args)
    names = [name for name in info.adapters if any(fnmatchcase(name, each) for each in args.adapter or ["*"])]
    # Sort by number, so that checkpoint-50 comes before checkpoint-100.
    names.sort(key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name))
    yield from (Model(name, name, info.adapter_fingerprints[name], info, args) for name in names)


def _base_under(info: tokenwire.ModelInfo, args: argparse.Namespace) -> Iterator[Model]:
    """The base of a served adapter."""
    if info.base_model and info.base_fingerprint:
        yield Model(BASE, BASE, info.base_fingerprint, info, args)
    elif info.base_model and info.task == "generate":
        advice = "name it with --base" if args.model else "see its --serve-base"
        terminal.note(f"the base is left out, as the server does not offer it; {advice}")


def _checkpoints(model: str) -> list[str]:
    """A Trainer's checkpoints by step, and then any final model. Empty if `model` is no Trainer's folder."""
    folder = Path(model).expanduser()
    found = [str(path) for path in folder.glob("checkpoint-*/") if step_of(path.name) is not None]
    has_final = found and any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    return sorted(found, key=lambda name: step_of(name) or 0) + ([str(folder)] if has_final else [])


def _chosen(sources: Sequence[str], patterns: Sequence[str]) -> list[str]:
    def matches(source: str, pattern: str) -> bool:
        return fnmatchcase(source, pattern) or fnmatchcase(Path(source).name, pattern)

    for pattern in patterns:
        if not any(matches(source, pattern) for source in sources):
            raise ValueError(f"--adapter {pattern}: the checkpoints are {', '.join(sources)}")
    return [source for source in sources if any(matches(source, each) for each in patterns or ["*"])]


def _in_turn(
    sources: Sequence[str], args: argparse.Namespace, fail: Callable[[str, str], None]
) -> Iterator[Model]:
    """Starts a server for each source, after ending the last, so that memory holds one model.

    An adapter is loaded into the running server instead, if that has its base and can take it.
    """
    needs_base, client, served = not args.base, None, args
    with ExitStack() as server:
        for name, source in [
            *([(BASE, args.base)] if args.base else []),
            *zip(sources, sources, strict=True),
        ]:
            if client and (model := _loaded(client, source, served)):
                yield model
                continue
            server.close()
            settings = {"model": source, "server_settings": {"serve_base": True}}
            served = argparse.Namespace(**vars(args) | settings)
            client = server.enter_context(open_client(served))
            try:
                info = client.info()
            except tokenwire.StartupError as error:
                if name == BASE:
                    raise
                fail(name, str(error))
                client = None
                continue
            if needs_base:
                yield from _base_under(info, served)
                needs_base = False
            yield Model(name, "", info.fingerprint, info, served)


def _recorded_base(source: str) -> str | None:
    """None unless the source is an adapter's folder. The server names what is wrong with a damaged one."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(Path(source, "adapter_config.json").read_bytes())["base_model_name_or_path"])
    return None


def _loaded(client: "tokenwire.Client", source: str, served: argparse.Namespace) -> Model | None:
    """None if the source needs a server of its own, as a full model or an adapter with embeddings does."""
    if not (base := _recorded_base(source)) or base != _recorded_base(served.model):
        return None
    try:
        client.load_adapter(_LOADED, Path(source).resolve())
    except tokenwire.TokenwireError:
        return None
    info = client.info()
    return Model(source, _LOADED, info.adapter_fingerprints[_LOADED], info, served)
