"""A CUDA error that spoils the device fails liveness. Any other fails one request."""

import pytest
import torch

import tokenwire
from tests.support.devices import PATHS
from tests.support.models.scripted import prompt_for
from tests.support.server import Server, wait_until


def lost(device):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize("path", PATHS)
def test_only_a_lost_device_fails_liveness(checkpoints, monkeypatch, caplog, path):
    with Server(checkpoints["scripted"], *PATHS[path], "--gpu-kernels", "off") as server:
        with server.steps(failing=[1]) as steps:
            with pytest.raises(tokenwire.InternalError):
                server.client.generate("a")
            assert server.client.generate(prompt_for("json")).text == '{"a":1}'
            server.settle()
            assert server.backend.alive

            monkeypatch.setattr(torch.cuda, "synchronize", lost)
            steps.failing.add(steps.count + 1)
            with pytest.raises(tokenwire.InternalError):
                server.client.generate("a")
        wait_until(lambda: not server.client.health("liveness"))
        assert not server.client.health()
    assert "has failed for good: CUDA error: an illegal memory access" in caplog.text
