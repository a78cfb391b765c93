"""Two ranks on the kernels and in graphs. Without two cards, the second rank is a simulated GPU too."""

from pathlib import Path

import pytest
import torch

from tests.gpu.support import GRAPHS, count_replays, flags_for
from tests.support.devices import REAL_GPU
from tests.support.engines import backend_for
from tests.support.models.expert_loras import save_lora
from tokenwire_server.startup.parallel import processes


@pytest.mark.skipif(REAL_GPU and torch.cuda.device_count() < 2, reason="needs two cards")
def test_both_ranks_replay_their_graphs_while_the_engine_runs_ahead(one_layer, tmp_path, monkeypatch):
    if not REAL_GPU:
        monkeypatch.setattr(processes, "RANK_MODULE", "tests.support.ranks")
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    folder, answer = one_layer
    tune = save_lora(folder, tmp_path, [{"prompt": "Hi"}], target_modules=["q_proj", "down_proj"])
    flags = ("--tensor-parallel", 2, "--adapter", f"tuned={tmp_path}", *flags_for(2, 6))
    with backend_for(folder, *flags) as backend:
        assert backend.reason == GRAPHS.replace(", which", " in 2 ranks, which")
        replays = count_replays(backend.backend.runner)
        backend.check((answer, None), (tune.answers[0], backend.load(tune.folder, 2)))
        assert backend.backend.overlap
    assert any(adapted for _, adapted in replays)
