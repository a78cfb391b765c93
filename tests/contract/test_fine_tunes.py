"""A fine-tune given as the --model answers as it did before it was saved."""

import pytest

from tests.support.devices import FLAGS, PATHS
from tests.support.models.fine_tunes import CASES, RECIPES, load
from tests.support.server import Server

ONLY_IN_PEFT = {
    "embedding_lora": "LoRA on model.embed_tokens",
    "ia3": "peft_type IA3",
    "prompt_tuning": "peft_type PROMPT_TUNING",
}


@pytest.mark.parametrize("name", [*(name for name in RECIPES if name not in ONLY_IN_PEFT), "nf4", "fp4"])
def test_it_gives_the_answers_that_it_gave_before_saving(fine_tunes, path, name):
    if (name, path) == ("gpt2_dora", "native"):
        path = "torch"
    with Server(fine_tunes[name].folder, *PATHS[path]) as server:
        fine_tunes[name].check(server.client.generate)
        info = server.client.info()
    base = RECIPES[name].base if name in RECIPES else name
    assert info.base_model == (str(fine_tunes[base].folder) if name in RECIPES else "")
    assert info.quantization == (base if base in ("nf4", "fp4") else "")


@pytest.mark.parametrize(("name", "cause"), ONLY_IN_PEFT.items())
def test_what_only_peft_can_run_goes_to_generate_with_the_reason(fine_tunes, name, cause, caplog):
    caplog.set_level("INFO", "tokenwire_server")
    with Server(fine_tunes[name].folder, *FLAGS) as server:
        fine_tunes[name].check(server.client.generate)
        assert server.client.info().backend == "generate"
        reply = server.client.generate("Hello", prompt_logprobs=True, max_new_tokens=1)
        assert len(reply.prompt_logprobs) == reply.summary.usage.prompt_tokens
    assert f"only peft can run the adapter's {cause}" in caplog.text


def test_quantizing_on_loading_equals_the_saved_checkpoint(fine_tunes, path):
    with Server(fine_tunes["llama"].folder, "--quantize", "nf4", *PATHS[path]) as server:
        fine_tunes["nf4"].check(server.client.generate)
    flags = ["--base-model", fine_tunes["llama"].folder, "--quantize", "nf4", *PATHS[path]]
    with Server(fine_tunes["qlora"].folder, *flags) as server:
        fine_tunes["qlora"].check(server.client.generate)


@pytest.mark.parametrize(("name", "flags"), [("int8", []), ("llama", ["--quantize", "int8"])])
def test_8_bit_weights(fine_tunes, path, name, flags):
    with Server(fine_tunes[name].folder, *flags, *PATHS[path]) as server:
        assert server.client.info().quantization == "int8"
        if path == "native":
            fine_tunes["int8"].check(server.client.generate)
        # bitsandbytes rounds the activations to 8 bits too.
        for case, answer in zip(CASES, fine_tunes["int8"].answers, strict=True):
            given = [*answer.prompt_ids, *answer.token_ids]
            scored = server.client.generate(token_ids=given, prompt_logprobs=True, max_new_tokens=1)
            logprobs = [entry.logprob for entry in scored.prompt_logprobs[len(answer.prompt_ids) :]]
            assert logprobs == pytest.approx(answer.logprobs, abs=0.25), case


@pytest.mark.parametrize(("saved", "asked"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_dtype_applies_to_a_quantized_checkpoint(fine_tunes, path, tmp_path, saved, asked):
    load(fine_tunes["llama"].folder, "nf4", saved).save_pretrained(tmp_path)
    with Server(
        tmp_path, "--base-model", fine_tunes["llama"].folder, *PATHS[path], "--dtype", asked
    ) as server:
        assert server.client.info().dtype == asked
        assert len(server.client.generate("Hi", max_new_tokens=2, ignore_eos=True).token_ids) == 2
