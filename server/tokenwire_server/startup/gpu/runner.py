"""Builds the torch runner on a GPU, with Triton kernels and CUDA graphs. Either can fall back."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from tokenwire_server.api.errors import DeviceLostError, StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.quantized import packed_tensor
from tokenwire_server.models import gpu, placement
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.lora.files import open_adapter
from tokenwire_server.models.lora.low_rank import BaseLayer, LowRank, Updates
from tokenwire_server.prompts.vocabulary import size_of
from tokenwire_server.runners.torch.adapters import AdapterRoom
from tokenwire_server.runners.torch.patches.patch import FOUR_BIT
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.capacity import Capacity, plan_capacity
from tokenwire_server.startup.comparison import Comparison
from tokenwire_server.startup.gpu.memory import room_for_cache
from tokenwire_server.startup.kernel_patches import install_patches
from tokenwire_server.startup.runners import VerifiedRunner, cause_of, expected_with

log = logging.getLogger(__name__)

_SPARE_FRACTION = 0.05  # of the memory beside the largest step: for the graphs, and for fragmentation
_PROBE_RANK = 8
# Relative to a layer's input. Light in the body, where rounding would grow with it, and heavy in the head,
# so that leaving the adapter out shows even in bfloat16.
_PROBE_BODY, _PROBE_HEAD = 0.03, 2.0


def build_on_gpu(checkpoint: Checkpoint, config: Config) -> VerifiedRunner:
    gpus = placement.devices_of(checkpoint.model)
    with _stopping_if_lost(gpus, "--backend generate"):
        return _build_with_fallbacks(checkpoint, config, gpus)


def _build_with_fallbacks(
    checkpoint: Checkpoint, config: Config, gpus: Collection[torch.device]
) -> VerifiedRunner:
    runner, comparison = _runner_and_comparison(checkpoint, config)
    context = checkpoint.metadata.context_tokens
    fallbacks: list[str] = []
    features: list[str] = []
    compare, advice = partial(comparison.check, runner), placement.nf4_advice(checkpoint.model)

    @contextmanager
    def optional(feature: str, flag: str = "--gpu-kernels") -> Iterator[None]:
        try:
            with _stopping_if_lost(gpus, f"{flag} off"):
                yield
        except StartupError:
            raise
        except Exception as error:
            fallbacks.append(f"no {feature}, because {cause_of(error)}")
            log.warning("%s", fallbacks[-1])

    def allocate() -> Capacity:
        room, fitting_context = room_for_cache(runner, config, context, comparison.adapters[1], advice)
        capacity = plan_capacity(
            config, runner.cache_spec, fitting_context, max(0, room - _named_bytes(config))
        )
        runner.allocate(capacity.block_count, capacity.state_count, capacity.window_count)
        taken = capacity.kv_bytes(runner.cache_spec) + capacity.state_count * runner.cache_spec.state_bytes
        runner.adapter_room = AdapterRoom(room * (1 - _SPARE_FRACTION) - taken)
        return capacity

    if config.gpu_kernels == "auto":
        with optional("Triton kernels"), ExitStack() as undo:
            runner.use_kernels(context)
            patches = install_patches(runner.patches(), compare, optional, undo)
            log.info("kernels beyond attention and adapters: %s", ", ".join(patches) or "none")
            if FOUR_BIT not in patches:
                packed_tensor.dequantize(checkpoint.model)
            if not (metadata := checkpoint.metadata).pooling:
                with optional("sampling kernels"):
                    runner.use_sampling_kernels(size_of(metadata.tokenizer, metadata.vocabulary_rows))
            capacity = allocate()
            undo.pop_all()
            features.append("Triton kernels")
    if not features:
        runner.use_plain_torch()
        packed_tensor.dequantize(checkpoint.model)
        compare()
        capacity = allocate()
    elif config.cuda_graphs == "auto":
        from tokenwire_server.startup.gpu.graphs import capture_graphs  # it needs Triton

        runner.graphs = capture_graphs(runner, comparison, capacity, partial(optional, flag="--cuda-graphs"))
        features += ["CUDA graphs"] if runner.graphs else []
    title = f"torch runner with {' and '.join(features) or 'plain attention'}"
    return VerifiedRunner(runner, title, capacity, comparison.adapters[0], gpus=gpus, fallbacks=fallbacks)


def _runner_and_comparison(checkpoint: Checkpoint, config: Config) -> tuple[TorchRunner, Comparison]:
    """The runner, and a comparison of the served model beside a stand-in for any named adapters."""
    model = checkpoint.model
    hooks = AdapterHooks(model)
    subjects = [checkpoint.updates]
    if config.takes_named_adapters:
        subjects.append(_probe_adapter(model, _layers_to_adapt(model, hooks.layers(), config)))
    expected = [expected_with(updates, checkpoint, hooks) for updates in subjects]
    runner = TorchRunner(model, hooks)
    adapters = [updates and runner.prepare(updates) for updates in subjects]
    return runner, Comparison((expected[0], adapters[0]), (expected[-1], adapters[-1]))


def _named_tensors(config: Config) -> Iterator[tuple[str, torch.Size]]:
    """The names and shapes of the LoRA tensors of the --adapter flags."""
    for _, source in config.adapter:
        with suppress(Exception):  # loading it gives the error
            shapes = open_adapter(Source.find(source)).shapes
            yield from ((name, shape) for name, shape in shapes.items() if ".lora_" in name)


def _named_bytes(config: Config) -> int:
    """What the --adapter flags will take, in float32."""
    return sum(shape.numel() for _, shape in _named_tensors(config)) * torch.float32.itemsize


def _layers_to_adapt(model: Any, layers: Mapping[str, BaseLayer], config: Config) -> Mapping[str, BaseLayer]:
    """Those that a named adapter may change. A graph with adapters launches their kernels for each."""
    if config.admin_key_file:
        return layers
    # By a module's own name, as the rest of its path may be another class's.
    names = {name.partition(".lora_")[0].rpartition(".")[2] for name, _ in _named_tensors(config)}
    head = model.get_output_embeddings()  # where the probe shows best
    return {
        path: layer
        for path, layer in layers.items()
        if layer.is_bare or path.rpartition(".")[2] in names or model.get_submodule(path) is head
    }


def _probe_adapter(model: Any, layers: Mapping[str, BaseLayer]) -> Updates:
    generator, head = torch.Generator().manual_seed(0), model.get_output_embeddings()
    updates = {}
    for path, layer in layers.items():
        if layer.experts:  # the graphs would then run every adapter's experts as if it had LoRA on them
            continue
        outputs, inputs = layer.shape
        strength = _PROBE_HEAD if model.get_submodule(path) is head else _PROBE_BODY
        down = torch.randn(_PROBE_RANK, inputs, generator=generator) / inputs**0.5
        up = torch.randn(outputs, _PROBE_RANK, generator=generator) * strength / _PROBE_RANK**0.5
        updates[path] = LowRank(down, up)
    return updates


@contextmanager
def _stopping_if_lost(gpus: Collection[torch.device], remedy: str) -> Iterator[None]:
    """Stop start-up if a fault has lost the device, and name the flag that leaves its cause out."""
    try:
        yield
    except StartupError:
        raise
    except Exception:
        try:
            gpu.check_usable(gpus)
        except DeviceLostError as lost:
            raise StartupError(f"{lost}; try {remedy}") from lost
        raise
