"""Reads the TOML file that --config names."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.request import Options
from tokenwire_server.config import values
from tokenwire_server.config.settings import SETTINGS, Setting
from tokenwire_server.config.tables import FIELD_NAMES, normalized, read_table

_TABLES = ("defaults", "fixed")


def read_file(name: str) -> tuple[dict[str, list[str]], dict[str, Options]]:
    """The file's settings, as the strings that flags would give, and its [defaults] and [fixed] tables."""
    try:
        text = values.file_text(name)
        document = normalized(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        # The repr shows what an editor hides, such as a no-break space.
        lines = [text.split("\n")[int(number) - 1] for number in re.findall(r"at line (\d+)", str(error))]
        raise StartupError(
            " ".join([f"{name} is not valid TOML: {error}", *(f"{line!r:.200}" for line in lines[-1:])])
        ) from None
    except RecursionError:
        raise StartupError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise StartupError(f"--config {name} {error}") from None
    return read_document(document, name, Path(name).expanduser().parent)


def read_document(
    document: dict[str, Any], name: str, folder: Path
) -> tuple[dict[str, list[str]], dict[str, Options]]:
    """As `read_file`, for parsed values. Errors start with `name`, and paths are tried in `folder` first."""
    texts, tables = {}, {}
    for key, value in document.items():
        try:
            if key in _TABLES:
                tables[key] = read_table(value)
            elif key in SETTINGS:
                texts[key] = _texts(SETTINGS[key], value, folder)
            elif key == "sampling_defaults":
                document[key] = values.one_of("tokenwire", "transformers")(str(value))
            elif key in FIELD_NAMES:
                raise ValueError("belongs in the [defaults] or the [fixed] table")
            else:
                raise ValueError(
                    f"is not a known key{values.suggestion(key, [*SETTINGS, *_TABLES, *FIELD_NAMES])}"
                )
        except ValueError as error:
            raise StartupError(f"{name}: {f'[{key}]' if key in _TABLES else repr(key)} {error}") from None
    if len(tables) == 2 and (both := tables["defaults"].by_field().keys() & tables["fixed"].by_field()):
        raise StartupError(f"{name}: {min(both)} is in both [defaults] and [fixed]")
    if document.get("sampling_defaults") == "tokenwire":
        _migrate_sampling_defaults(tables)
    return texts, tables


def _migrate_sampling_defaults(tables: dict[str, Options]) -> None:
    """Stored files may have this removed key. Its value `tokenwire` asked for sampling at 0.7."""
    if not any("temperature" in table.sampling for table in tables.values()):
        defaults = tables.get("defaults", Options())
        tables["defaults"] = replace(defaults, sampling={**defaults.sampling, "temperature": 0.7})


def _texts(setting: Setting, value: Any, folder: Path) -> list[str]:
    if setting.parse is values.named_source and isinstance(value, dict):
        value = [f"{name}={source}" for name, source in values.typed(dict[str, str], value).items()]
    # A number may stand for text, as in `revision = 2`. The setting's parser then checks that text.
    kind = list[bool] if setting.parse is values.switch else list[str | int | float]
    items = values.typed(kind, value if setting.repeats and isinstance(value, list) else [value])
    if not setting.may_be_path:
        return list(map(str, items))
    if setting.parse is values.named_source:
        pairs = (str(item).partition("=") for item in items)
        return [
            f"{name}={_resolved(folder, source)}" if equals else _resolved(folder, name)
            for name, equals, source in pairs
        ]
    return [_resolved(folder, str(item)) for item in items]


def _resolved(folder: Path, text: str) -> str:
    try:
        return str(folder / text) if text and (folder / text).exists() else text
    except OSError:  # an inline template is too long for a path
        return text
