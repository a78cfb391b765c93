"""The kit keeps all the device code that the card would run, and stays within its size."""

import struct
import subprocess

import pytest

from scripts.gpu_check import kit
from scripts.gpu_check.fatbin import trim

PTX, CUBIN = 1, 2


def fatbin(*images):
    body = b"".join(struct.pack("<H2xIQ12xI32x", kind, 64, len(code), sm) + code for kind, sm, code in images)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def library(section):
    """An ELF file whose sections are their names and that one."""
    names = b"\0.nv_fatbin\0"
    table = struct.pack("<I20xQQ24xI20xQQ24x", 0, 192, len(names), 1, 192 + len(names), len(section))
    return struct.pack("<40xQ12xHH", 64, 2, 0) + table + names + section + b"host code"


def test_each_fatbin_shrinks_in_place_to_what_the_card_would_take_from_it():
    hopper, hopper_a, old_ptx = (CUBIN, 90, b"sm_90..."), (CUBIN, 90, b"sm_90a.."), (PTX, 80, b"text...." * 2)
    smallest, ampere, new_ptx = (CUBIN, 75, b"smallest"), (CUBIN, 80, b"a" * 24), (PTX, 100, b"b" * 24)
    cases = {
        fatbin(smallest, hopper_a, old_ptx, hopper): fatbin(hopper_a, hopper),
        fatbin(new_ptx, ampere, old_ptx): fatbin(old_ptx),
        fatbin(ampere, new_ptx): fatbin(smallest),
    }
    expected = b"".join(kept.ljust(len(whole), b"\0") for whole, kept in cases.items())
    assert trim(library(b"".join(cases))) == library(expected)


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="no fatbin starts"):
        trim(library(fatbin((CUBIN, 90, b"")) + b"\1" * 16))


def test_the_tracked_files_count_towards_the_kits_limit(tmp_path):
    (folder := tmp_path / "kit").mkdir()
    with (folder / "peer.tar.xz").open("wb") as archive:
        archive.truncate(60 * 2**20)
    (tmp_path / "source").write_text("1")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    kit.check_size(folder, tmp_path)
    subprocess.run(["git", "add", "source"], cwd=tmp_path, check=True)
    with pytest.raises(SystemExit, match="must fit in 60 MiB"):
        kit.check_size(folder, tmp_path)
