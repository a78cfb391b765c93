"""Builds null_driver.c, on which CUDA programs run without a card and compute nothing."""

import re
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".c")
_CUDA = "nvidia/cu13"
_REPLACED = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13")


def _function_names(site: Path) -> set[str]:
    libraries = [site / _CUDA / "lib" / name for name in _REPLACED]
    exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", *libraries], text=True)
    driver = re.findall(r"\bcu[A-Z]\w+", (site / _CUDA / "include/cuda.h").read_text())
    return {
        *re.findall(r" T (_*cu\w+)", exported),
        *(name + version for name in driver for version in ("", "_v2", "_v3")),
        *re.findall(r'"(nvml[A-Z]\w+)"', (site / "pynvml.py").read_text()),
    }


def build(folder: Path, site: Path) -> dict[str, str]:
    """The variables that put a process on the null driver. `site` holds torch's CUDA build and pynvml."""
    folder.mkdir(parents=True, exist_ok=True)
    rest, library = folder / "rest.c", folder / "libcuda.so.1"
    stub = "__attribute__((weak)) long {}() {{ return 0; }}\n"
    rest.write_text("".join(map(stub.format, sorted(_function_names(site)))))
    # Triton's headers are an older CUDA's, and only supply the crt folder that the runtime's wheel lacks.
    command = [
        "cc",
        "-shared",
        "-fPIC",
        f"-I{site}/{_CUDA}/include",
        f"-I{site}/triton/backends/nvidia/include",
    ]
    subprocess.run([*command, f"-Wl,-soname,{library.name}", _SOURCE, rest, "-o", library], check=True)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(library.name)
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # so that each result reads as zeros, and each token as id 0
    }
