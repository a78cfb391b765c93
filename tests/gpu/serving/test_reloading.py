"""A reload on a GPU: the new weights get graphs of their own, if the card has room for both versions."""

import pytest

import tokenwire
from tests.gpu.support import note_steps
from tests.support.devices import PATHS
from tests.support.models.reference import Reference
from tests.support.models.runs import reload_flags, save_step
from tests.support.server import Server
from tokenwire_server.models import gpu

pytestmark = pytest.mark.usefixtures("quick_starts")


def test_new_weights_run_in_new_graphs_unless_the_card_is_too_full(one_layer, tmp_path, monkeypatch):
    flags = [*PATHS["torch"], *reload_flags(tmp_path), "--max-running", 2, "--max-context", 12]
    new = save_step(one_layer[0], tmp_path / "new", 1)
    with Server(one_layer[0], *flags, admin_key="admin-secret") as server:
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "held_bytes", lambda device: 2**40)
            with pytest.raises(tokenwire.TokenwireError, match="a lower --kv-cache-bytes"):
                server.client.reload("new")
        assert server.client.reload("new").changed == ()
        steps = note_steps(server.backend.runner)
        reply = server.client.generate("Hi", max_new_tokens=3, top_logprobs=0)
    Reference(new).answer({"prompt": "Hi"}, 3).check(reply)
    assert steps
    assert None not in steps
