"""Translates an adapter's names from the class that it was trained on to the class that is loaded.

The same layer is `model.language_model.layers.0` in a multimodal class, `language_model.model.layers.0` in
that class before transformers 4.52, and `model.layers.0` in the text-only class.
"""

import copy
import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from tokenwire_server.api.errors import LoadError
from tokenwire_server.hf.module_tree import ModuleTree
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.models.weights.names import DECODER_FORMS

log = logging.getLogger(__name__)


def fit_adapter(adapter: AdapterFiles, tree: ModuleTree) -> AdapterFiles | None:
    """The adapter in the loaded model's names, and without its towers. None if that leaves nothing."""
    if adapter.config.is_prompt_learning:
        return adapter
    to_loaded = _prefixes(adapter.shapes, tree)
    names = {saved: _moved(saved, to_loaded) for saved in adapter.shapes}
    if left_out := [saved for saved, name in names.items() if tree.is_left_out(name)]:
        log.warning(
            "for text, leaving out %d tensors of the adapter %s that it does not pass through, such as %s",
            len(left_out),
            adapter.source.location,
            left_out[0],
        )
        if len(left_out) == len(names):
            return None
        for saved in left_out:
            del names[saved]
    config = _fitted_config(adapter.config, tree, {loaded: saved for saved, loaded in to_loaded.items()})
    if _targets_embeddings(config, tree) and not any(
        n.startswith(f"{tree.embeddings}.") for n in names.values()
    ):
        raise LoadError(f"the adapter has no tensors for {tree.embeddings}, which its target_modules name")
    settings = adapter.settings
    if not getattr(config, "modules_to_save", None):
        settings = settings | {"modules_to_save": None}
    return replace(adapter, settings=settings, config=config, names=names)


def _targets_embeddings(config: Any, tree: ModuleTree) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    return bool(
        getattr(config, "target_modules", None) and check_target_module_exists(config, tree.embeddings)
    )


def _prefixes(tensors: Collection[str], tree: ModuleTree) -> dict[str, str]:
    """The paths of the decoder and the head in training, each with its path in the loaded model."""
    inside = f"{tree.decoder}."
    children = {path.removeprefix(inside).split(".")[0] for path in tree.modules if path.startswith(inside)}
    for decoder, head in [(tree.decoder, tree.head), *DECODER_FORMS.items()]:
        starts = tuple(f"{decoder}.{child}." for child in children)
        if any(name.startswith(starts) for name in tensors):
            moves = {f"{decoder}.{child}": f"{inside}{child}" for child in children}
            return moves | ({head: tree.head} if head and tree.head else {})
    on_head = [
        head for head in DECODER_FORMS.values() if any(name.startswith(f"{head}.") for name in tensors)
    ]
    return {on_head[0]: tree.head} if on_head and tree.head else {}


def _moved(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def _fitted_config(saved: Any, tree: ModuleTree, to_trained: Mapping[str, str]) -> Any:
    """A copy in which each setting that selects by name selects what it did in training.

    A setting is spelt out as full paths only if it would select something else.
    """
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    config = copy.deepcopy(saved)
    trained = {path: _moved(path, to_trained) for path in (*tree.modules, *tree.parameters)}
    modules = [path for path in tree.modules if not tree.is_left_out(f"{path}.weight")]

    def selected(paths: Collection[str], matches: Callable[[str], object]) -> list[str]:
        return [path for path in paths if matches(trained[path])]

    def respelt(paths: Collection[str], matches: Callable[[str], object]) -> list[str] | None:
        meant = selected(paths, matches)
        return None if meant == list(filter(matches, paths)) else meant

    if getattr(saved, "target_modules", None):
        meant = selected(modules, lambda name: check_target_module_exists(saved, name))
        # If it selects nothing, the tensors were renamed after training and the config was not.
        if not meant:
            trained = {path: path for path in trained}
            meant = selected(modules, lambda name: check_target_module_exists(saved, name))
        if meant != [path for path in tree.modules if check_target_module_exists(saved, path)]:
            config.target_modules = set(meant)
            config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for setting, paths, dot in [
        ("target_parameters", tree.parameters, "."),
        ("modules_to_save", modules, ""),
        ("feedforward_modules", modules, ""),
    ]:
        value = getattr(saved, setting, None)
        if value and (found := respelt(paths, _matcher(value, dot))) is not None:
            setattr(config, setting, found)
    # Saved towers are left out, and so do not change the base.
    if (whole := getattr(config, "modules_to_save", None)) and not any(map(_matcher(whole, ""), modules)):
        config.modules_to_save = None
    if isinstance(rows := getattr(saved, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {
            path: ids for key, ids in rows.items() for path in respelt(modules, _matcher([key], "")) or [key]
        }
    is_renamed = any(path != name for path, name in trained.items())
    for setting in ("rank_pattern", "alpha_pattern"):
        if is_renamed and (pattern := getattr(saved, setting, None)):
            values = {path: pattern.get(get_pattern_key(pattern, name)) for path, name in trained.items()}
            if any(value != pattern.get(get_pattern_key(pattern, path)) for path, value in values.items()):
                setattr(config, setting, {f"^{re.escape(p)}": v for p, v in values.items() if v is not None})
    return config


def _matcher(selector: str | Collection[str], dot: str) -> Callable[[str], object]:
    """As peft reads such a setting: a string is a regex, and a list holds endings."""
    if isinstance(selector, str):
        return re.compile(selector).fullmatch
    endings = tuple(dot + ending for ending in selector)
    return lambda name: f".{name}".endswith(endings)
