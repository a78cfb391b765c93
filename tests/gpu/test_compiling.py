"""Every kernel compiles for Ampere and for Hopper, and fits them."""

import json
import os
import subprocess
import sys

import pytest

KERNELS = {"_write", "_decode", "_merge", "_prefill", "_shrink", "_expand"}
LEAST_SHARED_BYTES = 99 * 2**10  # of sm_86 and sm_89, which run what sm_80 does


@pytest.mark.parametrize("capability", ["80", "90"])
def test_each_kernel_compiles_ahead_of_time(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", capability]
    reports = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert len(reports) == 4 * (len(KERNELS) + 2)  # the LoRA kernels twice
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["target"] == capability
        assert report["shared_bytes"] <= LEAST_SHARED_BYTES, report
        if report["bits"] == 16:
            assert report["spilled_bytes"] == 0, report
            assert report["tensor_cores"] == (report["kernel"] not in ("_write", "_merge")), report
