"""The interpreter's settings in each of the server's processes."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# With Python's default of 5 ms, one busy thread would hold up every step, or every gRPC message.
_SWITCH_INTERVAL_SECONDS = 0.0005


def log_to_stderr() -> None:
    """Send the log to sys.stderr. Call this again after replacing that stream."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", force=True
    )


def set_log_level(name: str) -> None:
    logging.getLogger("tokenwire_server").setLevel(name.upper())


def set_up_process() -> None:
    log_to_stderr()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    if not (sys.stderr and sys.stderr.isatty()):  # the libraries read these as they are imported
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TQDM_DISABLE", "1")


def forbid_hub_kernels() -> None:
    """Keep libraries from downloading kernels and running them. Call it before they are imported."""
    # By default transformers swaps a model's layers for the hub's, and would fail without the package.
    os.environ["USE_HUB_KERNELS"] = "NO"
    _hide_kernels_package()  # several of its quantizers ignore that variable


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    before = {name: sys.modules[name] for name in ["kernels"] if name in sys.modules}
    _hide_kernels_package()
    try:
        yield
    finally:
        del sys.modules["kernels"]
        sys.modules.update(before)


def _hide_kernels_package() -> None:
    sys.modules["kernels"] = None  # type: ignore[assignment]
