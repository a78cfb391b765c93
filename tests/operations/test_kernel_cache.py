"""A damaged library in the kernel cache is never loaded."""

import ctypes

import pytest

from tests.support.models.scripted import prompt_for
from tests.support.server import Server
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.runners.cpu import build, quantizer

DAMAGES = {
    "half": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "one bit": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


@pytest.fixture
def small_library(tmp_path, monkeypatch):
    """A cached library of one function, since the real kernels take long to compile."""
    (sources := tmp_path / "csrc").mkdir()
    source = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
    (sources / "library.cpp").write_text(source)
    monkeypatch.setattr(build, "_SOURCES", sources)
    monkeypatch.setenv("TOKENWIRE_KERNEL_CACHE", str(tmp_path / "cache"))
    return build.library_path(())


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_built_again_once(small_library, damage, monkeypatch, caplog):
    damaged = DAMAGES[damage](small_library.read_bytes())
    small_library.write_bytes(damaged)
    rebuilt = build.library_path(())
    assert rebuilt.read_bytes() != damaged
    assert ctypes.CDLL(rebuilt).answer() == 42
    assert "damaged" in caplog.text
    assert list(rebuilt.parent.iterdir()) == [rebuilt]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.library_path(()) == rebuilt


def test_without_a_compiler_a_damaged_library_is_refused(small_library, monkeypatch):
    small_library.write_bytes(b"")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UnsupportedError, match=r"no C\+\+ compiler"):
        build.library_path(())


def test_a_full_disk_is_named(small_library, monkeypatch):
    small_library.unlink()
    lines = "ld: final link failed: No space left on device", "collect2: error: ld returned 1 exit status"
    monkeypatch.setenv("CXX", f"""sh -c 'echo "{lines[0]}" >&2; echo "{lines[1]}" >&2; exit 1'""")
    with pytest.raises(UnsupportedError, match=f"the disk of {small_library.parent} or of .* is full"):
        build.library_path(())


def test_a_server_whose_kernels_are_cut_in_half_serves_on_the_native_runner(
    checkpoints, tmp_path, monkeypatch
):
    sound = build.library_path(build.best_flags())
    cached = tmp_path / sound.name
    cached.write_bytes(DAMAGES["half"](sound.read_bytes()))
    monkeypatch.setenv("TOKENWIRE_KERNEL_CACHE", str(tmp_path))
    # Like ccache, it answers with an earlier build.
    monkeypatch.setenv("CXX", f"""sh -c 'for last; do :; done; cp "$0" "$last"' '{sound}'""")
    with Server(checkpoints["scripted"], "--runner", "native") as server:
        assert server.client.generate(prompt_for("json")).text == '{"a":1}'
    assert cached.read_bytes() == sound.read_bytes()


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_kernels_that_cannot_be_loaded_leave_quantizing_to_torch(checkpoints, tmp_path, monkeypatch, kind):
    # As in a cache that is mounted noexec.
    monkeypatch.setattr(build, "library_path", lambda flags: tmp_path / "unloadable.so")
    monkeypatch.setattr(quantizer, "_best_library", quantizer._best_library.__wrapped__)
    with Server(checkpoints["llama"], "--quantize", kind, "--device", "cpu") as server:
        info = server.client.info()
    assert (info.runner, info.quantization) == ("torch", kind)
    assert "set TOKENWIRE_KERNEL_CACHE" in info.backend_reason
