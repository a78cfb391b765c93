"""Every kernel compiles for Ampere, Ada and Hopper, and fits them."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.launches import LAUNCHERS

ON_TENSOR_CORES = {"_decode", "_prefill", "_shrink", "_expand", "_product", "_grouped_linear"}
OTHERS = {"_write", "_merge", "_add_and_norm", "_gated", "_rotate_and_write", "_convolve", "_scan"}
SAMPLING = {"_group_maxima", "_draw"}
SHARED_BYTES = {"80": 99 * 2**10, "89": 99 * 2**10, "90": 227 * 2**10}  # sm_86 has as little as sm_89
SPILL_BYTES_BETWEEN_SPLITS = 512


def check_spills(report):
    """A kernel that adds up splits in turn holds two totals, and may keep one in memory during its loop."""
    has_splits = report["kernel"] == "_product" or report["constants"].get("INVARIANT")
    assert report["spilled_bytes"] <= (SPILL_BYTES_BETWEEN_SPLITS if has_splits else 0), report
    assert not report["main_loop"].keys() & {"LDL", "STL"}, report


def check_dequantizing(report):
    """The weights are prefetched, and go from the PTX to the tensor cores without leaving their thread."""
    loop, sizes = report["main_loop"], report["constants"]
    assert "LDGSTS" in loop, report
    assert "LDG" not in loop, report
    if report["target"] == "90" or sizes["ROW_TILE"] <= 32:  # with more rows, Ampere's warps share weights
        assert not loop.keys() & {"STS", "STSM", "SHFL"}, report
        assert report["instructions_a_weight"] <= 6, report


@pytest.mark.parametrize("capability", ["80", "89", "90"])
def test_each_kernel_compiles_ahead_of_time(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", capability]
    reports = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert {report["case"] for report in reports} == {*LAUNCHERS, "sampling"}
    assert {report["kernel"] for report in reports} == ON_TENSOR_CORES | OTHERS | SAMPLING
    for report in reports:
        assert report["target"] == capability
        assert report["shared_bytes"] <= SHARED_BYTES[capability], report
        if report["bits"] == 16 or report["kernel"] in SAMPLING:
            check_spills(report)
            assert report["tensor_cores"] == (report["kernel"] in ON_TENSOR_CORES), report
    repacked = [r for r in reports if r["kernel"] == "_product" and r["constants"]["GROUP"] == 128]
    assert len(repacked) >= 7
    for report in repacked:
        check_dequantizing(report)
