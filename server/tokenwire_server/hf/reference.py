"""transformers' own model as the reference that a runner is compared with."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from tokenwire_server.hf.bridge import decoder_path
from tokenwire_server.hf.lora.attached import without_peft
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.quantized.bnb_layers import dense_weight, is_quantized
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.models.weights import int4
from tokenwire_server.models.weights.calibration import NO_CALIBRATION, Calibration
from tokenwire_server.models.weights.quantize import quantize

_WIDENED_ROWS = 2048


def keep_layers(model: Any, kept: Collection[int]) -> Any:
    """Empty the other layers, which then hand their input on. They stay, so that no index changes."""
    for index, layer in enumerate(model.get_submodule(decoder_path(model)).layers):
        if index not in kept:
            layer._modules.clear()
            layer.forward = lambda hidden_states, *_, **__: hidden_states
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, rf"\.layers\.{index}\."}
    return model


def with_layers(model_class: Any, kept: Collection[int]) -> Any:
    """A subclass that empties the other layers on the meta device, so that their tensors are never read."""

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        keep_layers(self, kept)

    return type(
        model_class.__name__, (model_class,), {"__module__": model_class.__module__, "__init__": build}
    )


def output_rows(model: PreTrainedModel, has_head: bool, kept: Tensor | list[int], **inputs: Any) -> Tensor:
    """The logits of some positions of one sequence, or without a head their last hidden states."""
    if has_head:
        return model(**inputs, use_cache=False, logits_to_keep=kept).logits[0]  # type: ignore[no-any-return]
    return model.base_model(**inputs, use_cache=False)[0][0, kept]  # type: ignore[no-any-return]


@torch.inference_mode()
def reference_rows(
    model: PreTrainedModel,
    has_head: bool,
    tokens: Sequence[int],
    positions: list[int],
    updates: Updates | None,
    as_native: str | None = None,
    calibration: Calibration = NO_CALIBRATION,
) -> Tensor:
    """With `as_native`, it computes in float32 as the native runner does, with experts in that format."""
    hooks = AdapterHooks(model)
    with ExitStack() as modes:
        modes.enter_context(hooks.applied_throughout(updates and hooks.prepare(updates)))
        if as_native is not None:
            modes.enter_context(NativeRounding(model, as_native, calibration, widen=True))
            modes.enter_context(_in_float32(model))
        return output_rows(model, has_head, positions, input_ids=torch.tensor([tokens], device=model.device))


@torch.inference_mode()
def decoder_rows(model: Any, tokens: Sequence[int], encoder_length: int, updates: Updates | None) -> Tensor:
    """An encoder-decoder model's logits. The first `encoder_length` tokens go to its encoder."""
    hooks, ids = AdapterHooks(model), torch.tensor([tokens], device=model.device)
    with hooks.applied_throughout(updates and hooks.prepare(updates)):
        inputs = {"input_ids": ids[:, :encoder_length], "decoder_input_ids": ids[:, encoder_length:]}
        return model(**inputs, use_cache=False).logits[0]  # type: ignore[no-any-return]


@torch.inference_mode()
def reference_reply(
    model: Any, tokenizer: Any, prompt_ids: Sequence[int], settings: Mapping[str, Any], processors: list[Any]
) -> list[int]:
    """The sequence that `generate` gives under these settings and logits processors."""
    prompt = torch.tensor([prompt_ids], device=model.device)
    sequences = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=GenerationConfig(**settings),
        logits_processor=LogitsProcessorList(processors),
        **({"tokenizer": tokenizer} if settings.get("stop_strings") else {}),
    )
    return list(sequences[0].tolist())


class _Float32Arithmetic(TorchFunctionMode):
    """Runs a dense decoder's 16-bit weights in float32, widening a slice at a time to spare memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            inputs, weight, *bias = args
            output = torch.cat(
                [func(inputs.float(), rows.float()) for rows in weight.split(_WIDENED_ROWS)], dim=-1
            )
            return output + bias[0] if bias and bias[0] is not None else output
        output = func(*args, **(kwargs or {}))
        return output.float() if func is functional.embedding else output


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Run the model in float32, as the native runner does. bitsandbytes would round activations."""
    quantized = list(filter(is_quantized, model.modules()))
    for module in quantized:
        module.forward = lambda x, layer=module: functional.linear(x, dense_weight(layer), layer.bias)
    try:
        with _Float32Arithmetic():
            yield
    finally:
        for module in quantized:
            del module.forward


class NativeRounding(TorchFunctionMode):
    """Rounds the weights that only the native runner quantizes: experts, and tied embeddings under int4.

    Each is quantized and restored as it is read, so that no stack or table is ever copied.
    """

    def __init__(self, model: Any, kind: str, calibration: Calibration, widen: bool) -> None:
        """`kind` is int8, int4, nf4 or empty. With `widen`, the experts are given in float32."""
        super().__init__()
        self._kind, self._calibration, self._widen = kind, calibration, widen
        # peft puts a wrapper's name into the path of a stack that it adapts.
        inner = without_peft(model).named_parameters()
        self._paths = {id(stack): name.replace(".base_layer", "") for name, stack in inner}
        self._transposed = {
            id(stack): module.is_transposed
            for module in model.modules()
            if hasattr(module, "is_transposed")  # transformers sets it on each module of stacked experts
            for stack in module.parameters(recurse=False)
            if stack.ndim == 3
        }
        is_8_bit = kind == int4.KIND and model.dtype != torch.float32
        self._8_bit_table = getattr(model.get_output_embeddings(), "weight", None) if is_8_bit else None
        if self._transposed:  # the other implementations do not take the experts one by one
            model.get_decoder().set_experts_implementation("eager")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.baddbmm and id(args[0]) in self._transposed:  # peft adds a LoRA to a whole stack
            args = (torch.stack([self._expert(args[0], index) for index in range(len(args[0]))]), *args[1:])
        elif func is Tensor.__getitem__ and id(args[0]) in self._transposed:
            return self._expert(*args)
        elif func is functional.embedding and args[1] is self._8_bit_table:
            rows = func(*args, **(kwargs or {}))
            rounded = quantize(rows.flatten(0, -2), "int8").dense().view(rows.shape)
            return rounded if self._widen else rounded.to(rows.dtype)
        return func(*args, **(kwargs or {}))

    def _expert(self, stack: Tensor, index: Any) -> Tensor:
        weight = stack[index]
        if self._kind:
            transposed = self._transposed[id(stack)]
            importance = self._calibration.importance_at(self._paths[id(stack)], int(index))
            weight = quantize(weight.T if transposed else weight, self._kind, importance).dense()
            weight = weight.T if transposed else weight
        return weight.float() if self._widen else weight.to(stack.dtype)
