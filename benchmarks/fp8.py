"""A model in block FP8 on the native runner, beside the same model in 16 bits and in int8."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import AutoConfig

from benchmarks.harness.results import Results
from benchmarks.harness.systems import tokenwire_server
from benchmarks.harness.workload import measure, workload_parser
from benchmarks.parts.weights import folder_of
from tokenwire_server.models.weights import fp8

_TILE = 128
_CONVERTED = Path(__file__).parents[1] / ".build" / "fp8-models"


def _in_tiles(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a scale for each tile."""
    outputs, inputs = weight.shape
    padded = pad(weight.float(), (0, -inputs % _TILE, 0, -outputs % _TILE))
    tiles = padded.view(len(padded) // _TILE, _TILE, -1, _TILE)
    scales = tiles.abs().amax(dim=(1, 3), keepdim=True).clamp(min=fp8.LEAST_PEAK) / fp8.LARGEST
    codes = (tiles / scales).view_as(padded)[:outputs, :inputs].to(torch.float8_e4m3fn)
    return codes.contiguous(), scales.squeeze((1, 3))


def _convert(source: Path, target: Path) -> None:
    """As Qwen3 is released. The model must be one safetensors file."""
    target.mkdir(parents=True, exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = _in_tiles(tensors[name])
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    for path in (*source.glob("tokenizer*"), *source.glob("generation_config.json")):
        shutil.copyfile(path, target / path.name)
    config = AutoConfig.from_pretrained(source)
    config.quantization_config = {"quant_method": fp8.KIND, "weight_block_size": [_TILE, _TILE]}
    config.save_pretrained(target)


def main() -> None:
    options = workload_parser(__doc__, streams=[1, 8]).parse_args()
    converted = _CONVERTED / options.model.strip("./").replace("/", "--")
    if not (converted / "config.json").exists():  # which is written last
        _convert(Path(folder_of(options.model)), converted)
    servers = {"16-bit": [options.model], "FP8": [str(converted)], "int8": [options.model, "--quantize=int8"]}
    with ExitStack() as stack:
        bursts = {
            name: stack.enter_context(tokenwire_server(*words, "--runner=native", "--speculation=off")).burst
            for name, words in servers.items()
        }
        print(measure(bursts, options, Results("tokens/s")).table())


if __name__ == "__main__":
    main()
