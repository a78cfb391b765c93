"""With no flags, fine-tunes and released models give `model.generate`'s tokens through every API."""

import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from tests.http.clients import CHAT, COMPLETIONS, RESPONSES, call, prompted, serve
from tests.support.models.checkpoints import with_settings
from tests.support.models.reference import Reference

ROUTES = {"Where is my parcel?": "shipping", "I was charged twice.": "billing", "It came broken.": "returns"}
ARTICLE = "The lighthouse at Kestrel Point will be lit again on Friday, forty years after it was shut."
BART_LARGE_CNN = {
    "bos_token_id": 0,
    "decoder_start_token_id": 2,
    "early_stopping": True,
    "eos_token_id": 1,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 1,
    "length_penalty": 2.0,
    "max_length": 142,
    "min_length": 56,
    "no_repeat_ngram_size": 3,
    "num_beams": 4,
}


def check_every_api(server, reference, prompt, **limit):
    """`limit` goes to `generate` alone, which would otherwise stop at 20 tokens."""
    raw = reference.token_ids({"prompt": prompt}, **limit)
    assert list(server.client.generate(prompt).token_ids) == raw
    assert (
        call(server, COMPLETIONS, {"prompt": prompt, "return_token_ids": True}).json["choices"][0][
            "token_ids"
        ]
        == raw
    )
    details = call(server, "/generate", prompted("/generate", prompt, details=True)).json["details"]
    assert [token["id"] for token in details["tokens"]] == raw

    messages = [{"role": "user", "content": prompt}]
    # A model without a template gets a transcript.
    source = (
        {"messages": messages}
        if reference.tokenizer.chat_template
        else {"prompt": f"User: {prompt}\nAssistant:"}
    )
    chat = reference.token_ids(source, **limit)
    reply = server.client.generate(messages=messages)
    assert list(reply.token_ids) == chat
    assert (
        call(server, CHAT, {"messages": messages, "return_token_ids": True}).json["choices"][0]["token_ids"]
        == chat
    )
    assert call(server, RESPONSES, {"input": prompt}).json["output"][0]["content"][0]["text"] == reply.text


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_fine_tune_from_trl(checkpoints, tmp_path, kind):
    rows = [
        {
            "prompt": [{"role": "user", "content": text}],
            "completion": [{"role": "assistant", "content": route}],
        }
        for text, route in ROUTES.items()
    ]
    settings = SFTConfig(
        output_dir=str(tmp_path),
        max_steps=20,
        learning_rate=0.01,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        disable_tqdm=True,
    )
    lora = (
        peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM") if kind == "lora" else None
    )
    trainer = SFTTrainer(
        str(checkpoints["llama"]), settings, train_dataset=Dataset.from_list(rows), peft_config=lora
    )
    trainer.train()
    trainer.save_model()
    loader = peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    reference = Reference(tmp_path, loader.from_pretrained(tmp_path, dtype=torch.float32))
    with serve(tmp_path) as server:
        assert server.client.info().backend == "batching"
        for prompt in ROUTES:
            check_every_api(server, reference, prompt, max_length=server.client.info().context_tokens)


def test_flan_t5():
    name = "google/flan-t5-small"
    with serve(name) as server:
        check_every_api(
            server, Reference(name), "Translate to German: My friend lives by the sea.", max_new_tokens=512
        )


def test_a_tiny_bart_with_the_settings_of_bart_large_cnn(checkpoints, tmp_path):
    folder = with_settings(checkpoints["bart"], tmp_path / "model", **BART_LARGE_CNN)
    with serve(folder) as server:
        check_every_api(server, Reference(folder), ARTICLE)
