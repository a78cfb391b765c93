"""A model on its way into a runner: how transformers computes it, and how a runner is given it."""

import gc
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.hf import placed
from tokenwire_server.hf.backends.batched import BatchedModel
from tokenwire_server.hf.backends.onednn_linears import use_onednn
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.lora.hooks import adaptable_layers
from tokenwire_server.hf.reference import reference_rows
from tokenwire_server.models import rope
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates, base_layers
from tokenwire_server.models.spec import Attention, GatedDelta, Linear, ModelSpec, Router
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.models.weights import Weights, int4, mxfp4
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.peaks import largest_activation
from tokenwire_server.runners.torch.runner import TorchModel, TorchRunner
from tokenwire_server.startup.comparison import Expected, by_position, compared_text

# A model with more weights than this in its layers is compared on a sample of them.
MOST_COMPARED_WEIGHTS = 2**29


def compared_layers(spec: ModelSpec, weights: Weights, updates: Updates | None) -> list[int]:
    """All layers of a small model. Of a large one, the last layer of each kind.

    Layers are of one kind if they have the same operations, sizes, formats and adapted parts.
    """
    each = [spec.with_layers([index]) for index in range(len(spec.layers))]
    linears = [[part for part in own.all(Linear) if ".layers." in f".{part.path}"] for own in each]
    sizes = (part.inputs * part.outputs * (part.experts or 1) for parts in linears for part in parts)
    if sum(sizes) <= MOST_COMPARED_WEIGHTS:
        return list(range(len(each)))
    kinds: dict[object, set[int]] = {}
    makers: dict[object, int] = {}  # Gemma 4's late layers read the keys and values of earlier ones
    for index, (own, parts) in enumerate(zip(each, linears, strict=True)):
        needed = {index, *(makers.setdefault(attention.kv, index) for attention in own.all(Attention))}
        forms = tuple((weights.entry(part.path).format, part.path in (updates or ())) for part in parts)
        shape = re.sub(r"layers\.\d+|index=\d+", "", repr(own.layers))
        kinds[shape, forms, len(needed)] = needed
    # In a model that is spread over cards, the first layer shows the move from one to another.
    return sorted(set([0] if len(weights.devices) > 1 else []).union(*kinds.values()))


class Candidate:
    """What the two kinds of model share: one with a spec, and one that stays in transformers' class."""

    is_sampled = False  # whether the comparison has only some of its layers
    is_unstable: bool  # see Expected

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.dtype = checkpoint, checkpoint.dtype
        metadata = checkpoint.metadata
        self.has_head = not metadata.is_headless_decoder
        self.tokens, self._positions = compared_text(metadata.tokenizer, metadata.context_tokens)

    def layers(self) -> dict[str, BaseLayer]:
        raise NotImplementedError

    def cast(self, dtype: torch.dtype) -> None:
        raise NotImplementedError

    def largest_activation(self) -> float:
        """Its magnitude on the compared text. It is NaN or infinite if one has overflowed."""
        raise NotImplementedError

    def torch_model(self, use_kernels: bool, whole: bool) -> TorchModel:
        """The `whole` model, or else the part that is compared."""
        raise NotImplementedError

    def new_runner(self, use_kernels: bool, whole: bool) -> TorchRunner:
        return TorchRunner(self.torch_model(use_kernels, whole))

    def _reference(self) -> Any:
        raise NotImplementedError

    def compared(self, updates: Updates | None) -> Updates | None:
        """The part of an adapter that is on the compared layers."""
        return updates

    def release(self) -> None:
        """Call it before the whole model is built for the last time."""

    def expected(
        self, adapters: Sequence[Updates | None], is_coarse: bool, as_native: str | None = None
    ) -> list[Expected]:
        """transformers' logits with each adapter. Call it once, and before a runner is built.

        `is_coarse` says that one side rounds to 8 bits what the other does not.
        """
        model, switch = self._reference(), rope.recompute_after(self.checkpoint.model_config)
        tolerance, found = tolerances("int8" if is_coarse else self.dtype).logits, []
        offset = switch if switch and len(self.tokens) > switch else 0
        for updates in map(self.compared, adapters):
            rows = reference_rows(
                model,
                self.has_head,
                self.tokens,
                self._positions,
                updates,
                as_native,
                self.checkpoint.metadata.calibration,
            )
            logits = by_position(self._positions, rows.float().cpu().numpy())
            found.append(Expected(self.tokens, logits, tolerance, offset, self.is_unstable))
        del model
        gc.collect()  # the reference must be gone before the runner takes its memory
        return found


class SpecCandidate(Candidate):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._plain = plain = checkpoint.take_plain()
        self.weights = plain.weights
        self._layers = compared_layers(plain.spec, plain.weights, checkpoint.updates)
        self._sample = plain.spec.with_layers(self._layers)
        self.is_sampled = len(self._layers) < len(plain.spec.layers)
        self.is_unstable = any(plain.spec.all(part) for part in (GatedDelta, Router))

    def spec(self, whole: bool) -> ModelSpec:
        return self._plain.spec if whole else self._sample

    def layers(self) -> dict[str, BaseLayer]:
        return base_layers(self._plain.spec, self.weights)

    def cast(self, dtype: torch.dtype) -> None:
        self.dtype, self.weights = dtype, self.weights.cast(dtype)

    def largest_activation(self) -> float:
        return largest_activation(
            Decoder(self._plain.spec, self.weights.dequantized(mxfp4.KIND)), self.tokens
        )

    def dense_formats(self, use_kernels: bool) -> list[str]:
        """The formats that are dequantized as they load."""
        # Plain torch would dequantize int4 for each token, and the 8-bit layers among it.
        is_slow = self.checkpoint.metadata.quantization == int4.KIND and not use_kernels
        return [mxfp4.KIND, *((int4.KIND, "int8") if is_slow else ())]

    def torch_model(self, use_kernels: bool, whole: bool) -> TorchModel:
        return Decoder(
            self.spec(whole), self.weights.dequantized(*self.dense_formats(use_kernels)), use_kernels
        )

    def _reference(self) -> Any:
        model = self._plain.reference(self._layers)
        placed.convert(model, self.dtype)
        return model

    def compared(self, updates: Updates | None) -> Updates | None:
        paths = self._sample.linears_by_path()
        return updates and {path: update for path, update in updates.items() if path in paths}

    def release(self) -> None:
        self._plain.release()


class ClassCandidate(Candidate):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._model = checkpoint.take_model()
        placed.settle(self._model, self.dtype)
        self.is_unstable = any(path.endswith(".experts") for path, _ in self._model.named_modules())

    @cached_property
    def _batched(self) -> BatchedModel:
        return BatchedModel(self._model, self.has_head)

    def layers(self) -> dict[str, BaseLayer]:
        return adaptable_layers(self._model)

    def cast(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        placed.convert(self._model, dtype)

    def largest_activation(self) -> float:
        peaks: list[Tensor] = []

        def note(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) and output else output
            if isinstance(first, Tensor) and first.is_floating_point() and first.numel():
                peaks.append(first.abs().max().float().cpu())

        with ExitStack() as hooks:
            for module in self._model.modules():
                hooks.enter_context(module.register_forward_hook(note))
            reference_rows(self._model, self.has_head, self.tokens, self._positions, None)
        return float(torch.stack(peaks).max())

    def torch_model(self, use_kernels: bool, whole: bool) -> TorchModel:
        if not use_kernels:
            use_onednn(self._model)
        return self._batched

    def _reference(self) -> Any:
        return self._model


def candidate_of(checkpoint: Checkpoint) -> Candidate:
    return SpecCandidate(checkpoint) if checkpoint.spec else ClassCandidate(checkpoint)
