"""Compiles the kernels on first use and keeps them in a cache folder.

The package ships C++ source and no binary, so that one pure wheel installs anywhere without a compiler.
A library's name ends in its checksum, because loading a damaged one can kill the process with SIGBUS.
Running this module builds every instruction set ahead of time, for an image that has no compiler.
"""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tokenwire_server.api.errors import UnsupportedError, tells_of_full_disk
from tokenwire_server.config.resources import compute_threads

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent / "csrc"
_DIGITS = 24
# Fusing is written out in the source. Left to the compiler, it could differ between tile shapes.
COMMON_FLAGS = ("-std=c++20", "-O3", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-pthread", "-fvisibility=hidden")
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# GCC's scheduling pass moves a tile's loads to the front, and then runs out of registers.
_NEON_FLAGS = ("-fno-schedule-insns",)
# Each instruction set is a library of its own, so no wide instruction can stray into a narrower build.
INSTRUCTION_SETS: dict[str, Sequence[str]] = {
    "avx512_bf16": (*_AVX512_FLAGS, "-mavx512vnni", "-mavx512bf16"),
    "avx512_vnni": (*_AVX512_FLAGS, "-mavx512vnni"),
    "avx512": _AVX512_FLAGS,
    "avx_vnni": (*_AVX2_FLAGS, "-mavxvnni"),
    "avx2": _AVX2_FLAGS,
    "neon_i8mm": (*_NEON_FLAGS, "-march=armv8.2-a+dotprod+i8mm"),
    "neon_dotprod": (*_NEON_FLAGS, "-march=armv8.2-a+dotprod"),
    "neon": _NEON_FLAGS,
    "portable": ("-DTOKENWIRE_LANES=4",),
}
# What each needs of the CPU: flags of /proc/cpuinfo, and in capitals torch's capability.
_NEEDS = {
    # Intel's bfloat16 products are slower than its float32 ones.
    "avx512_bf16": {"AVX512", "avx512_vnni", "avx512_bf16", "AuthenticAMD"},
    "avx512_vnni": {"AVX512", "avx512_vnni"},
    "avx512": {"AVX512"},
    "avx_vnni": {"AVX2", "avx_vnni"},
    "avx2": {"AVX2"},
    "neon_i8mm": {"asimddp", "i8mm"},
    "neon_dotprod": {"asimddp"},
}


def buildable_instruction_sets() -> list[str]:
    """Best first."""
    family = {"x86_64": "avx", "aarch64": "neon", "arm64": "neon"}.get(platform.machine(), "portable")
    return [name for name in INSTRUCTION_SETS if name.startswith((family, "portable"))]


def runnable_instruction_sets() -> list[str]:
    """Best first."""
    features = cpu_features()
    return [name for name in buildable_instruction_sets() if _NEEDS.get(name, set()) <= features]


def best_flags() -> Sequence[str]:
    """The compiler flags of the best instruction set that this CPU runs."""
    return INSTRUCTION_SETS[runnable_instruction_sets()[0]]


def cpu_features() -> set[str]:
    import torch

    # torch also knows whether the system has enabled the registers, and obeys ATEN_CPU_CAPABILITY.
    capability = torch.backends.cpu.get_cpu_capability()
    features = {capability, "AVX2"} if capability == "AVX512" else {capability}
    with suppress(OSError):
        features.update(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    return features


def cache_folder() -> Path:
    if folder := os.environ.get("TOKENWIRE_KERNEL_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenwire" / "kernels"


def library_path(flags: Sequence[str]) -> Path:
    """The library for these compiler flags, built now unless the cache has a sound one."""
    flags = (*COMMON_FLAGS, *_LIBRARY_FLAGS, *flags)
    digest = hashlib.sha256(
        repr((platform.system(), platform.machine(), platform.libc_ver(), flags)).encode()
    )
    for source in sorted(_SOURCES.rglob("*.*")):
        digest.update(source.read_bytes())
    folder, key = cache_folder(), digest.hexdigest()[:_DIGITS]
    cached = sorted(folder.glob(f"{key}-*.so"))
    for path in cached:
        with suppress(OSError):
            if path.name == _name(key, path):
                return path
    if cached:
        log.warning("the cached kernels in %s are damaged or unreadable", cached[0])
    built = _compile(flags, folder, key)
    for path in cached:
        if path != built:
            with suppress(OSError):
                path.unlink()
    return built


def _name(key: str, library: Path) -> str:
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:_DIGITS]}.so"


def _compile(flags: Sequence[str], cache: Path, key: str) -> Path:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["g++", "clang++", "c++"]
    compiler = next((words for words in map(shlex.split, candidates) if shutil.which(words[0])), None)
    if compiler is None:
        raise UnsupportedError(f"no C++ compiler was found to build it (tried {', '.join(candidates)})")
    log.info("compiling the native kernels into %s; this happens once", cache)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that servers that start together never load half a file.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = Path(folder) / f"{key}.so"
            command = [*compiler, *flags, str(_SOURCES / "library.cpp"), "-o", str(built)]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode and tells_of_full_disk(result.stderr):
                raise UnsupportedError(
                    f"it cannot be built, as the disk of {cache} or of {tempfile.gettempdir()} is full; "
                    "free some space, or set TOKENWIRE_KERNEL_CACHE or TMPDIR"
                )
            if result.returncode:
                cause = next((line for line in result.stderr.splitlines() if "error" in line), "no message")
                raise UnsupportedError(f"{compiler[0]} could not build it: {cause}")
            return built.replace(cache / _name(key, built))
    except OSError as error:
        raise UnsupportedError(
            f"it cannot be built in {cache} ({error.strerror}); set TOKENWIRE_KERNEL_CACHE"
        ) from error


if __name__ == "__main__":
    with ThreadPoolExecutor(compute_threads()) as pool:
        builds = {
            name: pool.submit(library_path, INSTRUCTION_SETS[name]) for name in buildable_instruction_sets()
        }
        for name, build in builds.items():
            print(name, build.result(), flush=True)
