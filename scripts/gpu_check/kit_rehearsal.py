"""Rehearses the real kit, vLLM included, on a machine without a card.

Run it with a Python that has a GPU host's packages at their own versions, as `make test-gpu-kit` does.
"""

import hashlib
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

from benchmarks.gpu.options import PEER_BFLOAT16, PEER_FP8, PEER_NF4
from scripts.gpu_check import kit, null_driver
from scripts.gpu_check.fatbin import ARCHITECTURE
from scripts.gpu_check.rehearsal import Host

_SITE = Path(sysconfig.get_path("purelib"))
_OFFLINE = "--offline"
# A network namespace whose only interface is the loopback, as on the host.
_WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def _cubins(library: bytes) -> list[str]:
    """A digest of each piece of machine code for the card, as NVIDIA's own tool finds them."""
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name, "library.so")).write_bytes(library)
        command = [f"{_SITE}/triton/backends/nvidia/bin/cuobjdump", "--extract-elf", "all", path.name]
        subprocess.run(command, cwd=name, stdout=subprocess.DEVNULL, check=True)
        cubins = Path(name).glob(f"*.sm_{ARCHITECTURE}*.cubin")
        return sorted(hashlib.sha256(cubin.read_bytes()).hexdigest() for cubin in cubins)


def _check_trimmed_library() -> None:
    vllm = [line for line in kit.listed(kit.PEER_LIST) if line.startswith("vllm==")]
    with tempfile.TemporaryDirectory() as name, tarfile.open(kit.KIT / "peer.tar.xz") as archive:
        [wheel] = kit.download(vllm, Path(name), kit.HOST_PYTHON, kit.HOST_MACHINE)
        released = _cubins(zipfile.Path(wheel, kit.TRIMMED).read_bytes())
        trimmed = archive.extractfile(kit.TRIMMED)
        if not (released and trimmed and _cubins(trimmed.read()) == released):
            sys.exit(f"the kit's {kit.TRIMMED} lacks some of the release's code for sm_{ARCHITECTURE}")
    print(f"The kit's {kit.TRIMMED} has all {len(released)} of the release's cubins for sm_{ARCHITECTURE}.")


def _rehearse(folder: Path) -> None:
    host = Host(Path(sys.executable), kit.KIT, folder)
    variables = null_driver.build(folder / "driver", _SITE)
    # The caches hold choices that were timed on the null driver, and must never reach a card.
    caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    variables |= {name: str(folder / name) for name in caches}
    host.benchmark("--servers", PEER_NF4, PEER_BFLOAT16, f"--models={folder / 'zeros'}", **variables)
    host.benchmark("--servers", PEER_FP8, f"--models={folder / 'zeros'}", **variables)
    host.benchmark(
        "--servers", PEER_NF4, "--shape=llama-3.1-70b", f"--models={folder / 'zeros'}", **variables
    )
    # Triton 3.6's interpreter, which a card does not use, fails with the host's NumPy.
    host.rehearse_on_the_cpu("--collect-only")


def main() -> None:
    if _OFFLINE in sys.argv:
        with tempfile.TemporaryDirectory() as name:
            _rehearse(Path(name))
    else:
        kit.check_size(kit.KIT, kit.ROOT)
        _check_trimmed_library()
        sys.exit(subprocess.call([*_WITHOUT_NETWORK, sys.executable, "-m", __spec__.name, _OFFLINE]))


if __name__ == "__main__":
    main()
