"""Packs what a GPU host lacks, vLLM among it, small enough to be copied there with the checkout."""

import argparse
import io
import lzma
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from scripts.gpu_check.fatbin import trim

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / ".build" / "gpu-kit"
# Each list becomes an archive of its name. The peer's packages stay apart, out of the server's sight.
SITE_LIST, PEER_LIST, HOST_LIST = (Path(__file__).with_name(f"{n}.txt") for n in ("site", "peer", "host"))
HOST_PYTHON, HOST_MACHINE = "3.12", "x86_64"
MOST_BYTES = 60 * 2**20  # for the kit and the tracked files together
TRIMMED = "vllm/_C_stable_libtorch.abi3.so"
_GLIBC_MINORS = range(17, 32)  # pip matches a manylinux tag exactly
_SMALLEST = 9 | lzma.PRESET_EXTREME  # its dictionary of 64 MiB spans FlashAttention's many similar kernels
# What a dense model on sm_90 with CUDA 13.0 never loads.
_LEFT_OUT = (
    *(f"bitsandbytes/libbitsandbytes_{build}*" for build in ("cuda11", "cuda12", "cuda132", "rocm", "xpu")),
    *(f"vllm/{name}*" for name in ("_moe_C", "_qutlass_C", "_flashmla", "_rust_tool_parser", "vllm-rs")),
    *(f"vllm/third_party/{name}/*" for name in ("deep_gemm", "fmha_sm100", "tml_fa4")),
    "vllm/vllm_flash_attn/_vllm_fa2_C*",
)


def download(requirements: list[str], folder: Path, python_version: str, machine: str) -> list[Path]:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check", "--no-deps"]
    command += ["--only-binary=:all:", "--implementation=cp", f"--python-version={python_version}"]
    command += [f"--platform={tag}_{machine}" for tag in tags]
    subprocess.run([*command, "--dest", str(folder), *requirements], check=True)
    return sorted(folder.glob("*.whl"))


def listed(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]


def pack(listing: Path, folder: Path, python_version: str, machine: str, preset: int) -> None:
    """Write the listed packages as one archive, which unpacks into a folder for PYTHONPATH."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as wheels,
        lzma.open(folder / f"{listing.stem}.tar.xz", "wb", preset=preset) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for name, data in _files(download(listed(listing), Path(wheels), python_version, machine)):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def _files(wheels: list[Path]) -> Iterator[tuple[str, bytes]]:
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            for name in wheel.namelist():
                if not name.endswith("/") and not any(fnmatch(name, pattern) for pattern in _LEFT_OUT):
                    yield name, trim(wheel.read(name)) if name == TRIMMED else wheel.read(name)


def check_size(kit: Path, checkout: Path) -> None:
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=checkout, text=True).split("\0")[:-1]
    kit_bytes = sum(path.stat().st_size for path in kit.iterdir())
    total = kit_bytes + sum(
        (checkout / name).stat().st_size for name in tracked if (checkout / name).exists()
    )
    print(f"{kit} holds {kit_bytes / 2**20:.1f} MiB, and {total / 2**20:.1f} MiB with the tracked files.")
    if total > MOST_BYTES:
        sys.exit(f"The kit and the tracked files must fit in {MOST_BYTES // 2**20} MiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default=HOST_PYTHON, help="of the GPU host")
    options = parser.parse_args()
    for listing in (SITE_LIST, PEER_LIST):
        pack(listing, KIT, options.python_version, HOST_MACHINE, _SMALLEST)
    check_size(KIT, ROOT)
