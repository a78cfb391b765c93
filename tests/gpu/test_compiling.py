"""Every kernel compiles for Ampere, Ada and Hopper, and fits them."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.launches import LAUNCHERS

ON_TENSOR_CORES = {"_decode", "_prefill", "_shrink", "_expand", "_four_bit_linear", "_grouped_linear"}
OTHERS = {"_write", "_merge", "_add_and_norm", "_gated", "_rotate_and_write", "_convolve", "_scan"}
LEAST_SHARED_BYTES = 99 * 2**10  # of sm_86 and sm_89


@pytest.mark.parametrize("capability", ["80", "89", "90"])
def test_each_kernel_compiles_ahead_of_time(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", capability]
    reports = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert {report["case"] for report in reports} == set(LAUNCHERS)
    assert {report["kernel"] for report in reports} == ON_TENSOR_CORES | OTHERS
    for report in reports:
        assert report["target"] == capability
        assert report["shared_bytes"] <= LEAST_SHARED_BYTES, report
        if report["bits"] == 16:
            assert report["spilled_bytes"] == 0, report
            assert report["tensor_cores"] == (report["kernel"] in ON_TENSOR_CORES), report
