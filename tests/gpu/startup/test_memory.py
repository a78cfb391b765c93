"""The KV cache takes what the largest step leaves."""

import pytest
import torch

from tests.support.engines import backend_for
from tests.support.models.checkpoints import save_random
from tokenwire_server.api.errors import LoadError, StartupError
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup import capacity

PLAIN = ("--gpu-kernels", "off")
BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4  # layers, keys and values, tokens, heads, head size, float32


@pytest.fixture
def batches(monkeypatch):
    """Each step so far, as its rows, its sequences and its longest context."""
    seen, logits = [], TorchRunner.forward

    def noted(runner, batch):
        seen.append((len(batch.token_ids), len(batch.adapters), batch.positions.max() + 1))
        return logits(runner, batch)

    monkeypatch.setattr(TorchRunner, "forward", noted)
    return seen


def test_the_cache_is_sized_after_the_largest_step(checkpoints, monkeypatch, batches):
    monkeypatch.setattr(capacity, "_STEP_TOKENS_GPU", 1024)
    monkeypatch.setattr(capacity, "_RUNNING_GPU", 64)
    monkeypatch.setattr(
        gpu, "free_bytes", lambda _: BLOCK_BYTES * (100 if (1024, 64, 256) in batches else 900)
    )
    with backend_for(checkpoints["llama"], *PLAIN) as backend:
        assert backend.backend.scheduler.cache.pool.size == 85
    with pytest.raises(StartupError, match=f"only {100 * BLOCK_BYTES} bytes of memory are free"):
        backend_for(checkpoints["llama"], *PLAIN, "--kv-cache-bytes", 101 * BLOCK_BYTES).__enter__()


def test_a_context_whose_step_does_not_fit_is_halved_unless_it_was_asked_for(tmp_path, monkeypatch, caplog):
    save_random(tmp_path, "llama", max_position_embeddings=4096)
    logits = TorchRunner.forward

    def short_of_memory(runner, batch):
        if batch.positions.max() >= 1024:
            raise torch.OutOfMemoryError
        return logits(runner, batch)

    monkeypatch.setattr(TorchRunner, "forward", short_of_memory)
    with backend_for(tmp_path, *PLAIN, "--max-running", 2) as backend:
        assert backend.started.execution.context_tokens == 1024
    assert "trying a context of 1024" in caplog.text
    with pytest.raises(StartupError, match="too little memory for a step with a context of 2048"):
        backend_for(tmp_path, *PLAIN, "--max-context", 2048).__enter__()


def test_a_context_whose_step_starves_the_cache_is_halved(tmp_path, monkeypatch, batches):
    save_random(tmp_path, "llama", max_position_embeddings=4096)
    monkeypatch.setattr(gpu, "free_bytes", lambda _: BLOCK_BYTES * (10 if batches[-1][2] > 2048 else 900))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: batches.append((0, 0, 0)))
    with backend_for(tmp_path, *PLAIN, "--max-running", 2) as backend:
        assert backend.started.execution.context_tokens == 2048


def test_adapters_get_room_and_never_take_the_steps(fine_tunes, monkeypatch):
    monkeypatch.setattr(gpu, "free_bytes", lambda _: 60 * BLOCK_BYTES)
    folder = fine_tunes["lora"].folder  # 8 blocks' worth
    with backend_for(fine_tunes["llama"].folder, *PLAIN, f"--adapter=a={folder}") as backend:
        assert backend.backend.scheduler.cache.pool.size == int(0.85 * 52)
        held = backend.load(folder, 2)
        with pytest.raises(LoadError, match=f"needs {8 * BLOCK_BYTES} bytes of GPU memory, and .* are left"):
            backend.load(folder, 3)
        del held
        assert backend.load(folder, 3).weights.rank == 8
