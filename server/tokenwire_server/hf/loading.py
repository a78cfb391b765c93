"""Loads a model's weights with transformers, whole or not at all."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import modeling_utils

from tokenwire_server.api.errors import explained
from tokenwire_server.hf import placed
from tokenwire_server.hf.bridge import Bridge
from tokenwire_server.hf.load_report import check_tensors, without_other_heads
from tokenwire_server.hf.pooling.heads import head_shapes
from tokenwire_server.hf.quantized import bnb_layers, methods, packed_tensor
from tokenwire_server.hf.saved import SavedModel, without_adapter
from tokenwire_server.models.files.source import COMPILED, Source
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import Weights, fp8, int4


def load_options(source: Source, quantize: str, model_config: Any, on_cpu: bool) -> dict[str, Any]:
    """The arguments with which `from_pretrained` reads these weights, and reports on their tensors."""
    return {
        "key_mapping": {re.escape(COMPILED): ""},
        "output_loading_info": True,
        **methods.load_options(quantize, model_config, on_cpu),
        **source.options,
    }


def load_model(saved: SavedModel, reference_class: Any = None) -> Any:
    """The model without its adapter. With a `reference_class`, it is only to be compared with."""
    config, plan, model_config = saved.config, saved.plan, saved.model_config
    # Our runners multiply by int8 weights as they are, while bitsandbytes' layers round their inputs too.
    ours = (int4.KIND, fp8.KIND, *(["int8"] if reference_class else ()))
    quantizes_later = plan.new_format in ours or bool(plan.new_format and plan.saved_format)
    # sdpa drops the attention softcap.
    softcapped = getattr(model_config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    quantized = f", which is quantized with {plan.saved_format}" if plan.saved_format else ""
    # A classifier's config has the adapter's labels. Its own head may then not fit, and
    # `without_other_heads` checks that the adapter brings one.
    labelled = {"config": model_config, "ignore_mismatched_sizes": True} if saved.has_labels else {}
    with (
        without_adapter(saved.sources.weights) as source,
        explained(f"cannot load {config.model!r}{quantized}"),
        _weights_allocated_apart(),
    ):
        flag = "auto" if quantizes_later else config.quantize
        options = load_options(source, flag, model_config, plan.devices == "cpu")
        if labelled and flag != "auto" and not plan.saved_format and plan.skeleton is not None:
            # An adapter brings its own head in floats, and transformers spares only a head's last layer.
            head = {name.rpartition(".")[0] for name in head_shapes(plan.skeleton)}
            options["quantization_config"].llm_int8_skip_modules = sorted(head)
        model, report = (reference_class or saved.loader).from_pretrained(
            source.location,
            dtype=plan.dtype,
            device_map=plan.devices,
            attn_implementation="eager" if softcapped else None,
            trust_remote_code=config.trust_remote_code,
            **labelled | options,
        )
    if saved.head != "generate":
        report = without_other_heads(model, report, saved.head, saved.adapter.shapes if saved.adapter else ())
    check_tensors(config.model, model, report)
    placed.check_not_offloaded(model)
    bnb_layers.restore_skipped_layers(model)
    methods.unpack(model)
    # transformers leaves a quantized checkpoint's other tensors as they were saved.
    placed.convert(model, model.dtype if isinstance(plan.dtype, str) else plan.dtype)
    if quantizes_later:
        calibration = saved.calibrator.run(lambda: _plain(model))
        packed_tensor.quantize_layers(
            model, methods.quantizable_layers(model), config.quantize, plan.quantizer, calibration
        )
    return model.eval().requires_grad_(False)


def _plain(model: Any) -> tuple[ModelSpec, Weights]:
    bridge = Bridge(model, with_head=False)
    return bridge.spec, bridge.weights


@contextmanager
def _weights_allocated_apart() -> Iterator[None]:
    """transformers reserves one block of GPU memory for all weights, and torch returns no part of a block.

    The memory of weights that are later joined or quantized would then be lost to the KV cache.
    """
    warm_up = modeling_utils.caching_allocator_warmup
    modeling_utils.caching_allocator_warmup = lambda *_, **__: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = warm_up
