"""Builds the torch runner on a GPU: on the Triton kernels in CUDA graphs, or else in plain torch."""

import gc
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch

from tokenwire_server.api.errors import DeviceLostError, StartupError, UnsupportedError, cause_of
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.lora.opening import open_adapter
from tokenwire_server.models import gpu
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.lora.low_rank import BaseLayer, LowRank, Updates
from tokenwire_server.prompts.vocabulary import size_of
from tokenwire_server.runners.torch.adapters import AdapterRoom
from tokenwire_server.runners.torch.mtp import TorchHead
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.candidates import Candidate
from tokenwire_server.startup.capacity import Capacity
from tokenwire_server.startup.comparison import Comparison, Expected
from tokenwire_server.startup.draft import Draft, load_head
from tokenwire_server.startup.gpu.dtype import use_float16_if_safe
from tokenwire_server.startup.gpu.memory import room_for_cache
from tokenwire_server.startup.runners import VerifiedRunner, allocate, build_compared

log = logging.getLogger(__name__)

_SPARE_FRACTION = 0.05  # of the memory beside the largest step: for the graphs, and for fragmentation
_PROBE_RANK = 8
# The probe LoRA's strength, relative to a layer's input. It is weak in the decoder's layers, where it would
# add rounding error, and strong in the LM head, so that a missing adapter shows even in bfloat16.
_PROBE_BODY, _PROBE_HEAD = 0.03, 2.0


def build_on_gpu(candidate: Candidate, config: Config) -> VerifiedRunner:
    with _stopping_if_lost(candidate.checkpoint.devices, "--backend generate"):
        use_float16_if_safe(candidate, config.dtype)
        return _build_with_fallback(candidate, config)


def _build_with_fallback(candidate: Candidate, config: Config) -> VerifiedRunner:
    checkpoint, gpus = candidate.checkpoint, candidate.checkpoint.devices
    adapters = [checkpoint.updates]
    if config.takes_named_adapters:  # a random LoRA stands in for the named adapters
        adapters.append(_probe_adapter(candidate.layers(), checkpoint.metadata.tree.head, config))
    # bitsandbytes' 8-bit layers round their inputs, and so do our FP8 ones where the card has that type.
    kind, is_16_bit = checkpoint.metadata.quantization, candidate.dtype.itemsize == 2
    is_coarse = kind == "int8" or (kind == "fp8" and is_16_bit and any(map(gpu.has_fp8, gpus)))
    expected = candidate.expected(adapters, is_coarse)
    start = partial(_start, candidate, config, adapters, [expected[0], expected[-1]])
    fallbacks: list[str] = []

    @contextmanager
    def optional(feature: str, flag: str) -> Iterator[None]:
        try:
            with _stopping_if_lost(gpus, f"{flag} off"):
                yield
        except StartupError:
            raise
        except Exception as error:
            fallbacks.append(f"no {feature}, because {cause_of(error)}")
            log.warning("%s", fallbacks[-1])

    started, features = None, "plain attention"
    if config.gpu_kernels == "auto":
        with optional("Triton kernels", "--gpu-kernels"):
            started, features = start(use_kernels=True), "Triton kernels"
    if fallbacks:
        gc.collect()  # from Python 3.12 on, a cycle in the traceback holds the failed runner's weights
    runner, comparison, capacity, draft = started or start(use_kernels=False)
    if started and config.cuda_graphs == "auto":
        from tokenwire_server.startup.gpu.graphs import capture_graphs  # it needs Triton

        runner.graphs = capture_graphs(runner, comparison, capacity, partial(optional, flag="--cuda-graphs"))
        features += " and CUDA graphs" if runner.graphs else ""
    title, served = f"torch runner with {features}", comparison.adapters[0]
    draft_model = draft.timed_beside(runner, served) if draft else None  # now that the graphs exist
    return VerifiedRunner(
        runner,
        title,
        candidate.dtype,
        capacity,
        served,
        gpus=gpus,
        fallbacks=fallbacks,
        draft_model=draft_model,
    )


def _start(
    candidate: Candidate,
    config: Config,
    adapters: Sequence[Updates | None],
    expected: Sequence[Expected],
    use_kernels: bool,
) -> tuple[TorchRunner, Comparison, Capacity, Draft | None]:
    """A compared runner with its cache, the comparison for its graphs, and its head."""
    metadata, context = candidate.checkpoint.metadata, candidate.checkpoint.metadata.context_tokens
    if use_kernels and not all(map(gpu.is_ampere_or_newer, candidate.checkpoint.devices)):
        raise UnsupportedError("the card is older than Ampere")

    def new_runner(whole: bool) -> TorchRunner:
        runner = candidate.new_runner(use_kernels, whole)
        if use_kernels:
            runner.use_kernels(
                context, None if metadata.pooling else size_of(metadata.tokenizer, metadata.vocabulary_rows)
            )
        return runner

    runner, placed = build_compared(candidate, new_runner, adapters, expected)
    comparison = Comparison((expected[0], placed[0]), (expected[1], placed[-1]))
    if use_kernels and config.cuda_graphs == "auto":
        comparison = comparison.on_own_logits(runner)
    new_head = partial(TorchHead, runner, kernel_context=context if use_kernels else 0)
    draft = load_head(config, candidate.checkpoint, candidate.dtype, new_head)
    room, context = room_for_cache(runner, config, context, placed[-1], candidate.checkpoint.memory_advice)
    cache_room = max(0, room - _named_bytes(config) * candidate.checkpoint.ranks)
    capacity, draft = allocate(runner, draft, config, context, metadata, cache_room)
    spec = draft.added_to(runner.cache_spec) if draft else runner.cache_spec
    taken = capacity.kv_bytes(spec) + capacity.state_count * spec.state_bytes
    runner.adapter_room = AdapterRoom((room * (1 - _SPARE_FRACTION) - taken) / candidate.checkpoint.ranks)
    return runner, comparison, capacity, draft


def _named_tensors(config: Config) -> Iterator[tuple[str, torch.Size]]:
    """The names and shapes of the LoRA tensors of the --adapter flags."""
    for _, source in config.adapter:
        with suppress(Exception):  # a bad adapter is reported when it is loaded
            shapes = open_adapter(Source.find(source)).shapes
            yield from ((name, shape) for name, shape in shapes.items() if ".lora_" in name)


def _named_bytes(config: Config) -> int:
    """The bytes that the adapters of the --adapter flags take in float32."""
    return sum(shape.numel() for _, shape in _named_tensors(config)) * torch.float32.itemsize


def _probe_adapter(layers: Mapping[str, BaseLayer], head: str | None, config: Config) -> Updates:
    """A random LoRA on each layer that a named adapter may change. Graphs get LoRA kernels only there."""
    # Match modules by their last name: the adapter may have been trained under another class's prefix.
    names = {name.partition(".lora_")[0].rpartition(".")[2] for name, _ in _named_tensors(config)}
    generator, updates = torch.Generator().manual_seed(0), {}
    for path, layer in layers.items():
        may_change = config.loads_adapters or layer.is_bare or path.rpartition(".")[2] in names
        # Skip expert stacks, or the graphs would launch the experts' LoRA kernels for every adapter.
        if layer.experts or not (may_change or path == head):
            continue
        (outputs, inputs), strength = layer.shape, _PROBE_HEAD if path == head else _PROBE_BODY
        down = torch.randn(_PROBE_RANK, inputs, generator=generator) / inputs**0.5
        up = torch.randn(outputs, _PROBE_RANK, generator=generator) * strength / _PROBE_RANK**0.5
        updates[path] = LowRank(down, up)
    return updates


@contextmanager
def _stopping_if_lost(gpus: Collection[torch.device], remedy: str) -> Iterator[None]:
    """Stop start-up if a fault has lost the device, and name the flag that avoids the failing code."""
    try:
        yield
    except StartupError:
        raise
    except DeviceLostError as lost:  # the ranks are out of step
        raise StartupError(f"{lost}; try {remedy}, or if memory is short a lower --max-context") from lost
    except Exception:
        try:
            gpu.check_usable(gpus)
        except DeviceLostError as lost:
            raise StartupError(f"{lost}; try {remedy}") from lost
        raise
