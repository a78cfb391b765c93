"""Multimodal model classes without their vision and audio towers, or with only the vision tower.

The wrapper class stays, because it has a say in the logits: Gemma 3's ignores `final_logit_softcapping`,
and Gemma 4's embeds image tokens as padding.
"""

import re
from functools import cache
from typing import Any, NoReturn

import torch
from transformers import AutoModel, PreTrainedConfig

# Modules beside the decoder that a text-only forward pass calls, by model type.
_NEEDED_BY_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}
# Towers that cannot be built without timm, even on the meta device.
_TIMM_TOWERS = ("timm_wrapper", "gemma3n_vision")


class LeftOut(torch.nn.Module):
    """A placeholder without weights, where a tower or its projector would be."""

    device = torch.device("cpu")  # Qwen2-Audio asks on every pass

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("this architecture runs its vision or audio modules on text too")


class _LeftOutConfig(PreTrainedConfig):
    """A tower's settings, from which `AutoModel.from_config` builds a placeholder."""

    model_type = "tokenwire_left_out"


class _LeftOutTower(LeftOut):
    config_class = _LeftOutConfig

    @classmethod
    def _from_config(cls, *_: Any, **__: Any) -> LeftOut:
        return cls()


AutoModel.register(_LeftOutConfig, _LeftOutTower)


@cache
def without_towers(wrapper: Any) -> Any:
    """A subclass that drops its towers while they are on the meta device, so their tensors are never read."""

    def build(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        parts = {name: getattr(config, name, None) for name in config.sub_configs}
        timm = {name: part for name, part in parts.items() if getattr(part, "model_type", "") in _TIMM_TOWERS}
        for name, part in timm.items():
            vars(config)[name] = _LeftOutConfig()  # assigning it would fail the config's type check
            vars(getattr(config, name)).update(vars(part))
        wrapper.__init__(self, config, *args, **kwargs)
        vars(config).update(timm)
        _drop_towers(self)

    def from_config(cls: Any, /, config: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
        return cls._from_config(config, dtype=dtype)

    def set_attn_implementation(self: Any, *args: Any, **kwargs: Any) -> None:
        # The wrapper's own method warns of each tower that it cannot find.
        decoder = self.get_decoder()
        (wrapper if decoder is self else type(decoder)).set_attn_implementation(decoder, *args, **kwargs)

    # transformers finds a class's tensor renamings and attention support by its name and module.
    members = {
        "__module__": wrapper.__module__,
        "__init__": build,
        "from_config": classmethod(from_config),
        "set_attn_implementation": set_attn_implementation,
    }
    return type(wrapper.__name__, (wrapper,), members)


@cache
def without_decoder(wrapper: Any) -> Any:
    """A subclass that keeps only what images pass through before the decoder."""

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        wrapper.__init__(self, *args, **kwargs)
        decoder, head = self.get_decoder(), self.get_output_embeddings()
        for parent in list(self.modules()):
            for name, child in list(parent.named_children()):
                if parent is decoder or child is head or "audio" in name:
                    setattr(parent, name, LeftOut())
        self.all_tied_weights_keys = {}
        self._keys_to_ignore_on_load_unexpected = {"."}

    members = {"__module__": wrapper.__module__, "__init__": build, "tie_weights": lambda *_, **__: None}
    return type(wrapper.__name__, (wrapper,), members)


def _drop_towers(model: Any) -> None:
    """Replace each module that neither holds nor is inside the decoder, the embeddings or the head."""
    text = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    needed = _NEEDED_BY_TEXT.get(model.config.model_type, ())
    dropped = []

    def prune(parent: torch.nn.Module, prefix: str) -> None:
        for name, child in list(parent.named_children()):
            if child in text or name in needed:
                continue
            if any(module in text for module in child.modules()):
                prune(child, f"{prefix}{name}.")
            else:
                setattr(parent, name, LeftOut())
                dropped.append(f"{prefix}{name}.")

    if model not in text:
        prune(model, "")
    model.all_tied_weights_keys = {
        copy: original
        for copy, original in model.all_tied_weights_keys.items()
        if not copy.startswith(tuple(dropped))
    }
    # transformers prints a table of all unexpected tensors that no pattern here excuses.
    model._keys_to_ignore_on_load_unexpected = {
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *(rf"^(model\.)?{re.escape(prefix.removeprefix('model.'))}" for prefix in dropped),
    }
