"""Every kernel compiles for Ampere, Ada and Hopper, and fits them."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.launches import LAUNCHERS

ON_TENSOR_CORES = {
    "_decode",
    "_prefill",
    "_shrink",
    "_expand",
    "_product",
    "_grouped_linear",
    "_packed_attention",
}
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


def is_repacked(report):
    return report["kernel"] == "_product" and report["constants"]["GROUP"] == 128


@pytest.fixture(scope="module", params=SHARED_BYTES)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def reports(capability, tmp_path_factory):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", capability]
    return [*map(json.loads, subprocess.check_output(command, env=os.environ | variables).splitlines())]


def test_no_kernel_is_left_out(reports, capability):
    for_fp8 = set() if capability == "80" else {"_round_inputs"}
    assert {report["kernel"] for report in reports} == ON_TENSOR_CORES | OTHERS | SAMPLING | for_fp8
    assert sum(map(is_repacked, reports)) >= 7


# A test for each case also makes xdist, which begins with the files of most tests, take this slow one first.
@pytest.mark.parametrize("case", [*LAUNCHERS, "sampling"])
def test_each_kernel_compiles_ahead_of_time(reports, capability, case):
    own = [report for report in reports if report["case"] == case]
    assert own
    for report in own:
        assert report["target"] == capability
        assert report["shared_bytes"] <= SHARED_BYTES[capability], report
        if report["bits"] == 16 or report["kernel"] in SAMPLING:
            check_spills(report)
            assert report["tensor_cores"] == (report["kernel"] in ON_TENSOR_CORES), report
        if is_repacked(report):
            check_dequantizing(report)
        if "FP8" in case:
            assert "LDG" not in report["main_loop"], report  # the scales are prefetched too
        if "FP8" in case and report["kernel"] == "_product":
            assert {"80": "HMMA", "89": "QMMA", "90": "QGMMA"}[capability] in report["main_loop"], report
