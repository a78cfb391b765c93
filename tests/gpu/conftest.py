import pytest

from tests.support import devices

if not devices.GPU:
    pytest.exit("run these with `make test-gpu-kernels` or `make test-gpu`", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture
def tensor_cores(monkeypatch):
    """For tests of equal bits, and of bfloat16."""
    if not devices.REAL_GPU:
        from tests.support.simulated_gpu import multiply_like_tensor_cores

        multiply_like_tensor_cores(monkeypatch)
