"""--tensor-parallel: quantized weights and adapters in shards, refusals, and the life of the ranks."""

import gc
import os
from contextlib import contextmanager
from unittest.mock import Mock

import psutil
import pytest

import tokenwire
from tests.operations.test_two_processes import is_running
from tests.support.engines import backend_for
from tests.support.models.families import CASES
from tests.support.models.fp8 import blocks, load_plain, save_fp8
from tests.support.models.int4 import save_4_bit
from tests.support.models.reference import Reference
from tests.support.processes import server_process
from tests.support.ranks import weight_share
from tests.support.server import PATIENCE, wait_until
from tokenwire_server.api.errors import StartupError, UnsupportedError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.models.sharding import Shard
from tokenwire_server.startup.parallel.follower import Follower

TWO = ("--tensor-parallel", 2)


@pytest.mark.parametrize("name", ["qlora", "qdora", "int8", "dora_with_bias", "tied_head"])
def test_a_fine_tune_answers_as_in_peft(fine_tunes, rank_threads, name):
    with backend_for(fine_tunes[name].folder, *TWO) as backend:
        backend.check(*((answer, None) for answer in fine_tunes[name].answers))
    assert weight_share(fine_tunes[name].folder, 2) <= 0.6


def test_fp8_and_gptq_are_cut_inside_their_blocks(tmp_path, rank_threads):
    fp8, plain = save_fp8(tmp_path / "fp8", "qwen3_moe", blocks(16, 64))
    for folder, model in (
        (fp8, load_plain(plain)),
        (tmp_path / "gptq", save_4_bit(tmp_path / "gptq", "gptq")),
    ):
        with backend_for(folder, *TWO) as backend:
            backend.check((Reference(folder, model).answer(CASES[0]), None))
        assert weight_share(folder, 2) <= 0.6


@pytest.mark.parametrize("kind", ["int8", "int4", "nf4"])
def test_quantize_gives_the_weights_of_one_rank(checkpoints, rank_threads, kind):
    def logprobs(*flags):
        with backend_for(checkpoints["llama"], "--quantize", kind, "--runner", "torch", *flags) as backend:
            return [entry.logprob for entry in backend.submit([5, 6, 7], max_new_tokens=4)().logprobs]

    assert logprobs(*TWO) == pytest.approx(logprobs(), abs=1e-4)


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "gpt_oss"])
def test_a_rank_reads_only_its_own_floats(families, monkeypatch, name):
    model, counts, read = Checkpoint(Config(str(families[name].folder))).take_plain(), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: counts.append(read(*given)) or counts[-1])
    shard = Shard(model.spec, model.weights, 1, 2).weights
    assert sum(entry.read().nbytes for entry in set(shard.entries.values())) == sum(counts)


def test_a_rank_drops_an_adapter_when_the_first_does(fine_tunes, rank_threads):
    with backend_for(fine_tunes["llama"].folder, *TWO) as backend:
        held = rank_threads[0].follower._adapters
        adapter = backend.load(fine_tunes["dora"].folder, 2)
        backend.check((fine_tunes["dora"].answers[0], adapter))
        assert len(held) == 1
        del adapter
        wait_until(lambda: (gc.collect(), backend.submit([5], max_new_tokens=1)()) and not held)


@pytest.mark.parametrize(
    ("name", "ranks", "cause"),
    [
        ("llama", 3, "--tensor-parallel 3: 3 ranks cannot share its 4 attention heads evenly"),
        ("gpt2", 2, "cannot shard it, because GPT2LMHeadModel is not in its table of families"),
        ("new_tokens", 2, "cannot shard it, because its adapter changes more than a LoRA does"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(fine_tunes, name, ranks, cause):
    with (
        pytest.raises(StartupError, match=cause),
        backend_for(fine_tunes[name].folder, "--tensor-parallel", ranks),
    ):
        pass


def test_act_order_is_sharded_once_dequantized_and_refused_while_packed(tmp_path, rank_threads):
    model = save_4_bit(tmp_path, "gptq", act_order=True)
    with backend_for(tmp_path, *TWO) as backend:
        backend.check((Reference(tmp_path, model).answer(CASES[0]), None))
    with pytest.raises(UnsupportedError, match="an act-order layer cannot be split"):
        weight_share(tmp_path, 2)


@pytest.mark.parametrize("call", ["open", "build"])
def test_a_rank_that_fails_to_load_names_its_cause(checkpoints, rank_threads, monkeypatch, call):
    monkeypatch.setattr(Follower, call, Mock(side_effect=OSError("the disk has gone")))
    monkeypatch.setattr("tokenwire_server.startup.parallel.processes._CAUSE_SECONDS", PATIENCE)
    with (
        pytest.raises(StartupError, match=r"rank 1.*the disk has gone"),
        backend_for(checkpoints["llama"], *TWO),
    ):
        pass


@contextmanager
def two_processes(tune, *flags):
    with (
        server_process(tune.folder, *TWO, *flags) as server,
        tokenwire.Client(server.address, timeout=PATIENCE) as client,
    ):
        tune.check(client.generate)
        processes = psutil.Process(server.process.pid).children(recursive=True)
        (rank,) = (each for each in processes if "tokenwire_server.rank_main" in each.cmdline())
        listening = [
            own.laddr.ip for each in processes for own in each.net_connections() if own.status == "LISTEN"
        ]
        assert set(listening) == {"127.0.0.1"}
        yield server, client, rank
    wait_until(lambda: not any(map(is_running, processes)))


def test_a_rank_that_dies_fails_liveness_at_once(fine_tunes):
    with two_processes(fine_tunes["qlora"]) as (server, client, rank):
        rank.kill()
        wait_until(lambda: not client.health("liveness"))
        with pytest.raises(tokenwire.UnavailableError):
            client.generate("Hi")
        wait_until(lambda: "rank 1 has ended" in server.log)


def test_a_rank_that_hangs_fails_liveness_and_ends_with_the_server(fine_tunes):
    with two_processes(fine_tunes["llama"], "--stuck-seconds", 4) as (_, client, rank):
        rank.suspend()
        with pytest.raises(tokenwire.DeadlineExceededError):
            client.generate("Hi", timeout=0.5)
        with pytest.raises(tokenwire.UnavailableError, match="no progress"):
            client.generate("Hi")
        wait_until(lambda: not client.health("liveness"))
