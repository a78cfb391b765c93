"""Which saved folders make up the served model."""

from dataclasses import dataclass
from pathlib import Path

from tokenwire_server.config.settings import Config
from tokenwire_server.errors import LoadError
from tokenwire_server.model.source import Source

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Layout:
    weights: Source
    adapter: Source | None
    # Where the tokenizer, the chat template and the generation settings are looked for, nearest first.
    places: list[Source]


def find_layout(config: Config) -> Layout:
    model = Source.find(config.model, config.revision)
    if config.revision and model.folder:
        raise LoadError(f"--revision is for hub models, and {config.model!r} is a local folder")
    places = own_places(model)
    given_base = Source.find(config.base_model) if config.base_model else None
    if not model.file(ADAPTER_CONFIG):
        _check_is_model(model)
        return Layout(model, None, [*places, given_base] if given_base else places)

    base = given_base or (model if model.has_model() else _recorded_base(model))
    _check_is_model(base)
    return Layout(base, model, list(dict.fromkeys([*places, *own_places(base)])))


def own_places(source: Source) -> list[Source]:
    """A Trainer often saves the tokenizer once, in the folder above its checkpoints."""
    if source.folder and (source.folder / "trainer_state.json").exists():
        return [source, Source(str(source.folder.resolve().parent))]
    return [source]


def _recorded_base(adapter: Source) -> Source:
    settings = adapter.json(ADAPTER_CONFIG)
    name = settings.get("base_model_name_or_path")
    if not name:
        raise LoadError(f"the adapter {adapter.location!r} records no base; name it with --base-model")
    if adapter.folder and not Path(name).exists() and (adapter.folder / name).is_dir():
        name = str(adapter.folder / name)
    try:
        return Source.find(name, settings.get("revision"))
    except LoadError as error:
        raise LoadError(f"the adapter's recorded base is gone; name it with --base-model ({error})") from None


def _check_is_model(source: Source) -> None:
    if source.file("config.json"):
        return
    inner = (
        sorted({path.parent.name for path in source.folder.glob("*/*config.json")}) if source.folder else []
    )
    advice = f"; give one of the folders in it: {', '.join(inner[:20])}" if inner else ""
    raise LoadError(f"{source.location!r} has no config.json, so it is not a saved model{advice}")
