"""TRL's own code against the server: GRPOTrainer, and the asynchronous trainer's client and worker."""

from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub.constants
import peft
import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import AsyncGRPOConfig, GRPOConfig, GRPOTrainer
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker, save_lora_adapter, select_adapter_sync

import tokenwire
from benchmarks.rollouts import logprob_distance
from examples.grpo import short_words
from tests.http.clients import serve
from tests.support.server import PATIENCE, Server
from tokenwire.trl import rollout_func

KEY = "an-admin-key-of-some-length"
ROWS = [{"prompt": [{"role": "user", "content": f"Say {word}."}]} for word in ("one", "two", "red", "blue")]
ON_A_CPU = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def lora(**options):
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)


@pytest.fixture(scope="module")
def served(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "key").write_text(KEY)
    (root := folder / "root").mkdir()
    flags = ["--admin-key-file", folder / "key", "--adapter-root", root]
    with Server(checkpoints["llama"], *flags, admin_key=KEY) as server:
        yield SimpleNamespace(client=server.client, root=root, model=str(checkpoints["llama"]))


@pytest.fixture
def trainer_with(served, tmp_path):
    def trainer_with(rollouts, peft_config, **settings):
        usual = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 12}
        args = GRPOConfig(str(tmp_path), save_strategy="no", disable_tqdm=True, **ON_A_CPU | usual | settings)
        data = Dataset.from_list(ROWS)
        return GRPOTrainer(
            served.model, first_id, args, train_dataset=data, peft_config=peft_config, rollout_func=rollouts
        )

    yield trainer_with
    assert (served.client.info().adapters, [*served.root.iterdir()]) == ((), [])


def first_id(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def test_each_steps_rollouts_come_from_that_steps_weights(served, trainer_with):
    rollouts, outputs = rollout_func(served.client, served.root), []

    def checked(prompts, trainer):
        outputs.append(rollouts(prompts, trainer))
        assert logprob_distance(trainer, outputs[-1]) < 1e-3
        return outputs[-1]

    trainer = trainer_with(checked, lora(), max_steps=3, learning_rate=0.03, temperature=1.5)
    trainer.train()
    assert logprob_distance(trainer, outputs[0]) > 0.05  # so stale weights would have shown
    assert [len({*map(tuple, output["completion_ids"])}) for output in outputs] == [8, 8, 8]


def test_greedy_rollouts_equal_the_trainers_own_and_end_at_its_tokens(served, trainer_with):
    settings = {"do_sample": False, "eos_token_id": [*range(100, 140)], "repetition_penalty": 1.3}
    trainer = trainer_with(None, lora(init_lora_weights=False), generation_kwargs=settings)
    trainer.eos_token_ids, prompts = settings["eos_token_id"], [row["prompt"] for row in ROWS[:3]]
    own, *_ = trainer._generate_single_turn(*trainer._tokenize_prompts(prompts), 1)
    assert rollout_func(served.client, served.root)(prompts, trainer)["completion_ids"] == own
    assert min(map(len, own)) < 12


@pytest.mark.parametrize(
    ("peft_config", "settings", "error", "message"),
    [
        (None, {}, ValueError, "one active LoRA"),
        (lora(), {"generation_kwargs": {"num_beams": 2}}, ValueError, "generation_kwargs num_beams"),
        (lora(modules_to_save=["norm"]), {}, tokenwire.InvalidRequestError, "modules_to_save"),
        (lora(), {"temperature": 1000.0}, tokenwire.InvalidRequestError, "temperature"),
    ],
)
def test_a_refusal_names_its_cause_and_leaks_nothing(
    served, trainer_with, peft_config, settings, error, message
):
    with pytest.raises(error, match=message):
        trainer_with(rollout_func(served.client, served.root), peft_config, max_steps=1, **settings).train()


@pytest.mark.parametrize(
    ("theirs", "is_quantized", "difference"),
    [
        ({"model": "other/model"}, False, "the server's is 'other/model'"),
        ({"dtype": "bfloat16"}, False, "dtype is float32, and the server's is bfloat16"),
        ({"quantization": "int8"}, False, "not quantized, and the server's is int8"),
        ({}, True, "is quantized, and the server's is not"),
    ],
)
def test_a_server_that_computes_otherwise_gets_one_warning(
    served, trainer_with, monkeypatch, theirs, is_quantized, difference
):
    trainer, info = trainer_with(None, lora()), replace(served.client.info(), **theirs)
    trainer.model.is_quantized = is_quantized
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=difference) as caught:  # noqa: PT031
        patch.setattr(served.client, "info", lambda **_: info)
        rollout_func(served.client, served.root)([ROWS[0]["prompt"]], trainer)
    assert sum("logprobs will differ" in str(each.message) for each in caught) == 1


def test_the_asynchronous_client_and_rollout_worker(checkpoints, tmp_path):
    """The calls are those of AsyncGRPOTrainer's weight sync. The trainer itself needs a card."""
    base = checkpoints["llama"]
    tokenizer = AutoTokenizer.from_pretrained(base)
    policies = {
        version: peft.get_peft_model(
            AutoModelForCausalLM.from_pretrained(base), lora(init_lora_weights=False)
        )
        for version in (1, 2)
    }
    with serve(base, "--rollouts", tmp_path) as server:
        url = f"http://{server.http_address}"
        settings = {"num_generations": 4, "max_completion_length": 6, "temperature": 0.7}
        config = AsyncGRPOConfig(str(tmp_path), vllm_server_base_url=url, **ON_A_CPU, **settings)
        client, accelerator = AsyncVLLMClient(url, PATIENCE), Accelerator(cpu=True)
        client.wait_for_server_ready()
        assert select_adapter_sync(client.get_server_info(), policies[1], config)
        assert client.get_max_model_len() == server.client.info().context_tokens
        assert client.get_dtype() == "torch.float32"
        worker = AsyncRolloutWorker(
            config,
            model_name=str(base),
            lora_name="trl-policy",
            dataset=Dataset.from_list(ROWS),
            reward_funcs=[short_words],
            processing_class=tokenizer,
            eos_token_ids=[tokenizer.eos_token_id],
        )

        def sync(version):
            name = f"trl-policy-v{version}"
            client.pause()
            save_lora_adapter(policies[version], accelerator, "default", str(tmp_path / ".vllm_lora" / name))
            client.load_lora_adapter(name, str(tmp_path / ".vllm_lora" / name))
            client.resume()
            worker.update_model_version(version)

        def first_sample_of(version):
            while True:
                worker.check_health(PATIENCE)
                sample = worker.rollout_buffer.get(timeout=PATIENCE)
                if getattr(sample, "model_version", None) == version:
                    return sample

        sync(1)
        worker.start()
        try:
            samples = {1: first_sample_of(1)}
            sync(2)
            samples[2] = first_sample_of(2)
        finally:
            worker.stop()
        client.unload_lora_adapter("trl-policy-v1")
        assert server.client.info().adapters == ("trl-policy-v2",)

    for version, sample in samples.items():
        ids, generated = torch.tensor(sample.input_ids).long(), sample.completion_mask[1:] > 0
        with torch.no_grad():
            logits = policies[version](ids[None]).logits[0, :-1, : len(tokenizer)]
        logprobs = (logits / 0.7).log_softmax(-1)[generated]
        sampled = logprobs.gather(1, ids[1:][generated, None])[:, 0]
        assert sample.old_log_probs[1:][generated] == pytest.approx(sampled.numpy(), abs=1e-3)
        # By value, since near ties may come in either order.
        top = logprobs.gather(1, torch.tensor(sample.sampler_ids[1:][generated][:, :8]).long())
        assert top.numpy() == pytest.approx(logprobs.topk(8).values.numpy(), abs=1e-4)
