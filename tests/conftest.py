import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ.setdefault("TOKENWIRE_KERNEL_CACHE", str(Path(__file__).parent.parent / ".build" / "kernels"))
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or its client asks the hub what to put in its user agent
pytest.register_assert_rewrite("tests.support")

from tests.support import devices  # noqa: E402

# Both before torch and Triton are imported.
if not devices.REAL_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if devices.GPU == "simulated":
    os.environ["TRITON_INTERPRET"] = "1"
pytest_plugins = ["tests.support.browser", *(["tests.strict"] if devices.REAL_GPU else [])]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of our imported modules, which differ with the tests that ran before.
providers._get_local_constants = lambda: providers._local_constants


def pytest_sessionstart():
    # A run in the background ignores SIGINT, and its children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if devices.REAL_GPU:
        import torch

        if not torch.cuda.is_available():
            pytest.exit("torch finds no GPU; `make test-gpu-kernels` needs none", pytest.ExitCode.USAGE_ERROR)
        # cuDNN rounds a convolution's float32 inputs to 11 bits, and the references are from a CPU.
        torch.backends.cudnn.allow_tf32 = False


_FROZEN_MODULES = pytest.StashKey()


def pytest_runtest_setup(item):
    """Keep the garbage collector off what has been imported, as the engine process does.

    Each server runs a full collection as it starts, which would walk all of torch and transformers.
    """
    if item.config.stash.get(_FROZEN_MODULES, 0) != len(sys.modules):
        item.config.stash[_FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks at exit


@pytest.fixture(scope="session", autouse=True)
def _simulated_gpu():
    with pytest.MonkeyPatch.context() as patch:
        if devices.GPU == "simulated":
            from tests.support.simulated_gpu import simulate

            simulate(patch)
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tests.support.models.checkpoints import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def fine_tunes(checkpoints, tmp_path_factory):
    from tests.support.models.fine_tunes import FineTunes

    return FineTunes(tmp_path_factory.mktemp("fine_tunes"), checkpoints)


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    from tests.support.models.families import Families

    return Families(tmp_path_factory.mktemp("families"))


@pytest.fixture
def rank_threads(monkeypatch):
    """Makes the ranks of --tensor-parallel threads, and lists them."""
    from tests.support.ranks import RankThread

    ranks = []

    def spawn(*given):
        ranks.append(RankThread(*given))
        return ranks[-1]

    monkeypatch.setattr("tokenwire_server.startup.parallel.processes.spawn", spawn)
    return ranks
