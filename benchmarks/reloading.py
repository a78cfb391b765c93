"""How long a reload takes beside streams, the longest pause that one of them sees, and its memory."""

import argparse
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import tokenwire
from benchmarks.harness.processes import processes_of, resident_bytes

_QUIET_SECONDS = 4
_SAMPLE_SECONDS = 0.1


def save_moved(model: str, folder: Path) -> None:
    """A copy with weights that no earlier run had, so that the start-up comparison is not skipped."""
    files = ["*.json", "*.jinja", "*.txt", "model*.safetensors"]
    source = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    for pattern in files:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    tensors = load_file(shard := min(folder.glob("*.safetensors")))
    torch.seed()
    smallest = min(tensors, key=lambda name: tensors[name].numel())
    tensors[smallest] = tensors[smallest] + 0.01 * torch.randn_like(tensors[smallest])
    save_file(tensors, folder / "moved", {"format": "pt"})
    (folder / "moved").replace(shard)


def stream_until(done: threading.Event, client: tokenwire.Client) -> list[tuple[float, float]]:
    """The start and end of each wait for a chunk, a reply's first included."""
    waits, last = [], time.monotonic()
    while not done.is_set():
        for _ in client.stream("The lighthouse keeper", max_new_tokens=64, ignore_eos=True, temperature=1):
            waits.append((last, last := time.monotonic()))
    return waits


def memory_until(done: threading.Event, server: int) -> list[int]:
    """Samples of the resident MiB of the server's processes."""
    samples = []
    while not done.wait(_SAMPLE_SECONDS):
        with suppress(psutil.NoSuchProcess):
            samples.append(resident_bytes(processes_of(server)) // 2**20)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=4)
    args, done = parser.parse_args(), threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.streams + 1) as pool:
        save_moved(args.model, Path(folder))
        with tokenwire.serve(args.model) as client:
            (server,) = psutil.Process().children()
            memory = pool.submit(memory_until, done, server.pid)
            streams = [pool.submit(stream_until, done, client) for _ in range(args.streams)]
            try:
                time.sleep(_QUIET_SECONDS if streams else 0)
                began = time.monotonic()
                client.reload(folder)
                print(f"the reload took {time.monotonic() - began:.1f} s beside {args.streams} streams")
                swapped = time.monotonic()
                time.sleep(_QUIET_SECONDS if streams else 0)
            finally:
                done.set()
            waits = [wait for stream in streams for wait in stream.result()]
    sizes = memory.result()
    print(f"resident memory: {sizes[0]} MiB before, {max(sizes)} at the peak, {sizes[-1]} after")
    phases = {"before": (0, began), "loading": (began, swapped), "after": (swapped, time.monotonic())}
    for name, (start, end) in phases.items():
        if pauses := sorted(1000 * (to - since) for since, to in waits if start < to <= end):
            print(
                f"{name}: pauses of {pauses[len(pauses) // 2]:.0f} ms at the median, {pauses[-1]:.0f} at most"
            )


if __name__ == "__main__":
    main()
