"""Has peft load an adapter that is more than a plain LoRA, so that whatever it saved comes back."""

import copy
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tokenwire_server.api.errors import LoadError, UnsupportedError
from tokenwire_server.hf.lora.hooks import adaptable_layers
from tokenwire_server.hf.quantized.bnb_layers import keep_8_bit_scales
from tokenwire_server.models.lora.files import PEFT_PREFIX, AdapterFiles
from tokenwire_server.models.lora.low_rank import Updates, low_rank

_NAME = "default"
# After a resize, peft saves these beside the copy that it loads into a wrapped module.
_SPARE_COPY = re.compile(
    r"\.((original_module|modules_to_save)\.(weight|bias)|token_adapter\.trainable_tokens_delta)$"
)
# These settings change the base once, as it loads, and leave ordinary LoRA layers behind.
_SETTLED_ON_LOADING = frozenset(
    ("bias", "init_lora_weights", "loftq_config", "modules_to_save", "trainable_token_indices")
)


def attach(model: Any, adapter: AdapterFiles, token_count: int) -> Any:
    """Wrap the model in a PeftModel. Every tensor must find its layer, and every layer its tensors."""
    from peft import PeftModel
    from peft.utils.other import AuxiliaryTrainingWrapper

    _resize_embeddings(model, adapter, token_count)
    options: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
    with _folder_for_peft(adapter) as folder:
        wrapped = PeftModel.from_pretrained(
            model, folder, _NAME, config=copy.deepcopy(adapter.config), **options
        )
        # Only `load_adapter` tells which tensors found no place, and loading twice changes nothing.
        mapping = getattr(model, "_checkpoint_conversion_mapping", None)
        report = wrapped.load_adapter(folder, _NAME, key_mapping=mapping, **options)
    wrappers = {
        path for path, module in wrapped.named_modules() if isinstance(module, AuxiliaryTrainingWrapper)
    }
    if strays := [name for name in report.unexpected_keys if _SPARE_COPY.sub("", name) not in wrappers]:
        raise LoadError(
            f"{len(strays)} of the adapter's tensors match no layer of the base, such as {strays[0]}"
        )
    if missing := report.missing_keys:
        raise LoadError(
            f"the adapter lacks {len(missing)} tensors that this base needs, such as {missing[0]}"
        )
    if adapter.settings.get("use_dora"):
        keep_8_bit_scales(wrapped)
    return wrapped.eval().requires_grad_(False)


def without_peft(model: Any) -> torch.nn.Module:
    """The transformers model inside a PeftModel, or else the model itself."""
    inner: torch.nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner


@contextmanager
def _folder_for_peft(adapter: AdapterFiles) -> Iterator[str]:
    """A folder with the adapter's tensors under the loaded model's names. peft reads them only from files."""
    if adapter.is_as_saved():
        yield str(adapter.weights.parent)
        return
    with tempfile.TemporaryDirectory() as folder:
        tensors = {PEFT_PREFIX + name: tensor for name, tensor in adapter.tensors().items()}
        torch.save(tensors, Path(folder) / "adapter_model.bin")  # safetensors refuses tied tensors
        yield folder


def _resize_embeddings(model: Any, adapter: AdapterFiles, token_count: int) -> None:
    """Give the base the vocabulary that it had in training."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = "|".join(
        re.escape(path) for path, module in model.named_modules() if any(module is t for t in tables)
    )
    table_name = re.compile(
        rf"({paths})(\.token_adapter)?(\.base_layer)?\.(weight|lora_B\.weight|lora_embedding_A)"
    )
    saved_rows = [
        shape[name.endswith("lora_embedding_A")]
        for name, shape in adapter.shapes.items()
        if table_name.fullmatch(name)
    ]
    old_rows = len(tables[0].weight)
    indices = adapter.settings.get("trainable_token_indices") or []
    trained = [
        index for part in (indices.values() if isinstance(indices, dict) else [indices]) for index in part
    ]
    if saved_rows:
        rows = saved_rows[0]
    else:
        rows = max(token_count, max(trained) + 1) if max(trained, default=0) >= old_rows else old_rows
    if rows == old_rows:
        return
    # More than the two tables may grow: the head's bias, or Gemma's per-layer table from a size of its own.
    before = {name: old.shape for name, old in model.named_parameters(remove_duplicate=False)}
    model.resize_token_embeddings(rows, mean_resizing=False)
    # Rows that the adapter does not fill get the mean, as in training; random ones would win picks.
    for name, parameter in model.named_parameters():
        if parameter.shape != before.get(name, parameter.shape):
            kept = before[name][0]
            parameter.data[kept:] = parameter.data[:kept].mean(dim=0)


def detach(wrapped: Any, adapter: AdapterFiles) -> tuple[Any, Updates]:
    """Split a peft model into its changed base and low-rank updates, or raise and leave it as it is."""
    from peft.tuners.lora import LoraLayer, ParamWrapper
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if settings := [name for name in adapter.beyond_plain_lora() if name not in _SETTLED_ON_LOADING]:
        raise UnsupportedError(f"only peft can run the adapter's {', '.join(settings)}")
    model = wrapped.get_base_model()
    adaptable = {_unwrapped(path): layer for path, layer in adaptable_layers(model).items()}
    replacements: dict[str, Any] = {}
    tables = {}
    updates = {}
    for path, module in model.named_modules():
        # peft nests a wrapper for each parameter that it targets in a module.
        is_nested = isinstance(module, ParamWrapper) and _unwrapped(path) in replacements
        if not is_nested and any(path.startswith(f"{outer}.") for outer in replacements):
            if isinstance(module, LoraLayer):
                raise UnsupportedError(
                    f"only peft can run the adapter's LoRA inside a saved module, at {path}"
                )
        elif isinstance(module, ModulesToSaveWrapper):
            replacements[path] = module.modules_to_save[_NAME]
        elif isinstance(module, TrainableTokensWrapper):
            replacements[path] = module.token_adapter.base_layer
            tables[path] = module.token_adapter.get_merged_weights([_NAME])
        elif isinstance(module, LoraLayer):
            layer: Any = module
            target = owner = _unwrapped(path)
            if isinstance(module, ParamWrapper):
                target = f"{owner}.{module.parameter_name}".removesuffix(".weight")
            if target not in adaptable:
                raise UnsupportedError(f"only peft can run the adapter's LoRA on {target}")
            replacements[owner] = layer.get_base_layer()
            # The tensors come from peft's layer, since peft may have renamed or stacked the saved ones.
            updates[target] = low_rank(
                adaptable[target],
                layer.lora_A[_NAME].weight,
                layer.lora_B[_NAME].weight,
                layer.scaling[_NAME],
                layer.lora_B[_NAME].bias,
                layer.lora_magnitude_vector[_NAME].weight if adapter.config.use_dora else None,
            )
    for path, module in replacements.items():
        model.set_submodule(path, module)
    for path, weight in tables.items():
        # A new parameter, so that a table that was tied to this one is left as it was.
        replacements[path].weight = torch.nn.Parameter(weight, requires_grad=False)
    return model, updates


def _unwrapped(path: str) -> str:
    """The path as it is without peft's wrappers."""
    return path.replace(".base_layer", "")
