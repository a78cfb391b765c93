"""The start-up of a classifier or an embedder: its settings, its backend and its named adapters."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tokenwire_server.api.errors import LoadError, StartupError
from tokenwire_server.api.pooling import Pooling, Task
from tokenwire_server.api.reply import Execution
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.pass_backend import PassBackend, PassRunner
from tokenwire_server.hf.backends.onednn_linears import use_onednn
from tokenwire_server.hf.backends.padded import PaddedModel
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.lora.plain import ADVICE, read_plain
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.hf.pooling import heads
from tokenwire_server.models import gpu, placement, rope
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.models.pooling import sentence_folder
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.startup.encoders import verified_encoder
from tokenwire_server.startup.runners import AdapterHost, prepared

log = logging.getLogger(__name__)

_ENCODER_RUNNING, _PADDED_RUNNING = 256, 64
_CPU_ROUND_TOKENS, _GPU_ROUND_TOKENS = 4096, 32768


def check_settings(config: Config, task: Task) -> None:
    """Refuse the settings that only a generating model has a use for."""
    names = ("draft_model", "prompt_template", "prompt_as_chat", "strip")
    unused = [f"--{name.replace('_', '-')}" for name in names if getattr(config, name)]
    for table in (config.defaults, config.fixed):
        unused += [name for name in table.by_field() if name.startswith(("sampling.", "output."))]
    if unused:
        raise StartupError(f"{unused[0]} is for a model that generates, and this one's task is to {task}")


def start_passes(
    model: Any, checkpoint: Checkpoint, config: Config, refusals: list[str]
) -> tuple[PassBackend, Execution, PaddedModel | None, Any]:
    """The backend, its description, the host of any named adapters, and the served adapter in that host."""
    metadata = checkpoint.metadata
    encoder, why_not = verified_encoder(model, checkpoint, config, config.max_running or _ENCODER_RUNNING)
    max_running = config.max_running or (_ENCODER_RUNNING if encoder else _PADDED_RUNNING)
    padded, how = None, ""
    if not encoder or config.takes_named_adapters:
        padded, how = _padded(model, metadata)
    if encoder:
        reasons = [f"unpadded on {encoder.title}, which matches transformers", *why_not]
        reasons += [f"named adapters run on {how}"] if padded else []
    else:
        reasons = [how, *(why_not or refusals or ["--backend asks for it"])]
    execution = Execution(
        backend="encoder" if encoder else "padded",
        runner=encoder.name if encoder else "",
        reason="; ".join(reasons),
        device=placement.device_names(checkpoint.devices),
        dtype=placement.dtype_name(encoder.dtype if encoder else model.dtype),
        context_tokens=metadata.context_tokens,
        max_running=max_running,
        max_prompt_logprobs=0,
    )

    def runner_for(adapter: Any) -> PassRunner:
        runner = encoder.runner if encoder and adapter is None else padded
        assert runner
        return runner

    devices = checkpoint.devices
    round_tokens = _GPU_ROUND_TOKENS if any(map(gpu.is_gpu, devices)) else _CPU_ROUND_TOKENS
    # An encoder has the served adapter in its weights.
    served = prepared(padded, checkpoint.updates) if padded and not encoder else None
    backend = PassBackend(runner_for, max_running, round_tokens, partial(gpu.check_usable, devices))
    return backend, execution, padded, served


def _padded(model: Any, metadata: ModelMetadata) -> tuple[PaddedModel, str]:
    assert metadata.pooling
    use_onednn(model.base_model)  # not on the head, which an adapter may swap
    padded, tolerance = PaddedModel(model, metadata.pooling), tolerances(model.dtype).answer
    rope_changes = rope.changes_within(model.config, metadata.context_tokens)  # with a batch's longest input
    padded.takes_padding = not rope_changes and _takes_padding(padded, metadata, tolerance)
    if padded.takes_padding:
        return padded, "transformers' own class, in padded batches"
    return padded, "transformers' own class, one input at a time, since it does not take padding"


def _takes_padding(model: PaddedModel, metadata: ModelMetadata, tolerance: float) -> bool:
    """Whether a text gives the same beside a longer one. Some heads read the last position, padded or not."""
    texts = ("Hi", "The ferry left the harbour at seven, carrying mail and lemons.")
    short, long = (metadata.tokenizer.encode(text)[-metadata.context_tokens :] for text in texts)
    try:
        alone = model.run([short], [()], None)[0]
        beside = model.run([short, long], [(), ()], None)[0]
    except Exception:  # a decoder's head refuses a batch if it has no pad token
        log.debug("a padded batch failed", exc_info=True)
        return False
    return bool(np.abs(alone - beside).max() <= tolerance * max(1, np.abs(alone).max()))


def read_pooled_adapter(
    adapter: AdapterFiles, metadata: ModelMetadata, host: AdapterHost
) -> tuple[Updates, Callable[[], Any], Pooling]:
    """A fitted, named adapter's updates, what gives them the host's form, and its pooling."""
    pooling = metadata.pooling
    assert pooling
    layers = host.layers()
    if metadata.is_headless_decoder:  # the head is then a step of the pooling, where no LoRA reaches it
        layers = {
            path: layer for path, layer in layers.items() if f"{path}.weight" not in metadata.head_shapes
        }
    updates = read_plain(heads.without_head(adapter, metadata.head_shapes), layers)
    head = {name: tensor for name, tensor in adapter.tensors().items() if name in metadata.head_shapes}
    for name, tensor in head.items():
        if (shape := tuple(tensor.shape)) != (served := metadata.head_shapes[name]):
            raise LoadError(
                f"the adapter's {name} has shape {shape}, and the served model's {served}; {ADVICE}"
            )
    if lacking := metadata.replaced_head - head.keys():
        raise LoadError(f"the adapter has no {min(lacking)}, and the served adapter has replaced the base's")
    if pooling.task == "embed" and adapter.source.file("modules.json"):
        own = sentence_folder.read_embedder(adapter.source, metadata.hidden_size)
        if (own.width, own.prompts) != (pooling.width, pooling.prompts):
            raise LoadError(f"the adapter has other dimensions or prompts than the served model; {ADVICE}")
        pooling = own
    elif pooling.task == "classify":
        pooling = _own_classifier(adapter, metadata, host)
    if head and pooling.modes:
        pooling = replace(pooling, steps=[heads.linear_head(head["score.weight"])])
    elif head:
        assert isinstance(host, PaddedModel)
        return updates, partial(host.prepare, updates, head), pooling
    return updates, partial(host.prepare, updates), pooling


def _own_classifier(adapter: AdapterFiles, metadata: ModelMetadata, host: AdapterHost) -> Pooling:
    """A named adapter's labels, activation and prompts, which are those that it would have as --model."""
    served = metadata.pooling
    assert served
    own = heads.read_classifier(replace(metadata.sources, adapter=adapter.source), served.width)
    if own.head != served.head:
        raise LoadError(f"the adapter has another kind of head than the served model; {ADVICE}")
    if own.reads_logits:
        return own
    pad_id = adapter.source.json("config.json").get("pad_token_id")
    reads_padding = not (served.modes or served.classifies_tokens)
    if isinstance(host, PaddedModel) and reads_padding and pad_id not in (None, host.pad_id):
        raise LoadError(
            f"the adapter's pad_token_id is {pad_id}, and the served model's {host.pad_id}; {ADVICE}"
        )
    if not served.modes or pad_id is None:
        pad_id = served.pad_id
    return replace(own, modes=served.modes, steps=served.steps, pad_id=pad_id)
