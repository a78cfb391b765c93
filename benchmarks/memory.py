"""Start-up and peak memory of a server with a random QLoRA of Llama 3.1 8B's shape. Linux only."""

import argparse
import re
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig

import tokenwire
from benchmarks.harness.processes import processes_of
from benchmarks.harness.random_adapter import projection_shapes, save_random_adapter
from benchmarks.harness.random_weights import mark_as_nf4, nf4_parts, noise
from benchmarks.harness.results import markdown
from benchmarks.harness.systems import tokenwire_server

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HIDDEN, _VOCABULARY = 4096, 128256
_CACHE_BYTES = 2**28


@cache
def _nf4(shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
    """Quantizing is slow, so layers of one shape get the same values. Each is stored separately."""
    return nf4_parts(noise(*shape))


def save_random_base(folder: Path, layers: int) -> None:
    config = LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=_HIDDEN,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    ones = torch.ones(_HIDDEN, dtype=torch.bfloat16)
    tensors = {name: noise(_VOCABULARY, _HIDDEN) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    norms = [
        f"model.layers.{n}.{name}_layernorm" for n in range(layers) for name in ("input", "post_attention")
    ]
    tensors |= {f"{path}.weight": ones.clone() for path in (*norms, "model.norm")}
    for path, shape in projection_shapes(str(folder)).items():
        tensors |= {f"{path}.{name}": part.clone() for name, part in _nf4(shape).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    mark_as_nf4(folder)
    AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder)


def _peak_memory(process_id: int) -> int:
    """Resident bytes, with the pages of mapped files."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())[0])


def _serve(adapter: Path, on_disk: int) -> list[str]:
    flags = ["--device", "cpu", "--runner", "native", "--speculation", "off"]
    with (
        tokenwire_server(str(adapter), *flags, "--kv-cache-bytes", str(_CACHE_BYTES)) as ours,
        tokenwire.Client(ours.address) as client,
    ):
        chunks = client.stream("The tide was out", max_new_tokens=9, ignore_eos=True)
        arrivals = [time.monotonic() for _ in chunks]
        peak = sum(_peak_memory(process.pid) for process in processes_of(ours.process_id))
        return [
            f"{ours.start_seconds:.0f} s",
            f"{peak / 1e9:.2f} GB ({peak / on_disk:.2f}x)",
            f"{ours.memory() / 1e9:.2f} GB",
            f"{(arrivals[-1] - arrivals[0]) / (len(arrivals) - 1):.2f} s a token",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as name:
        base, adapter = Path(name) / "base", Path(name) / "adapter"
        save_random_base(base, layers)
        save_random_adapter(adapter, str(base), rank=16)
        on_disk = sum(path.stat().st_size for path in Path(name).glob("*/*.safetensors"))
        # The second start remembers that the comparison with transformers passed.
        rows = [[start, *_serve(adapter, on_disk)] for start in ("first start", "second start")]
    header = [f"{on_disk / 1e9:.2f} GB on disk", "ready after", "peak memory", "while serving", "decoding"]
    print(markdown([header, *rows]))


if __name__ == "__main__":
    main()
