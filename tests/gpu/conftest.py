import pytest

from tests.support import devices

if not devices.GPU:
    pytest.exit("run these with `make test-gpu-kernels` or `make test-gpu`", pytest.ExitCode.USAGE_ERROR)
