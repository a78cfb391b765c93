import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TOKENWIRE_KERNEL_CACHE", str(Path(__file__).parent.parent / ".build" / "kernels"))
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tests.support.checkpoints import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def fine_tunes(checkpoints, tmp_path_factory):
    from tests.support.fine_tunes import FineTunes

    return FineTunes(tmp_path_factory.mktemp("fine_tunes"), checkpoints)
