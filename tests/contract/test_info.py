"""What the server says about itself and about a reply."""

import asyncio
import json
import shutil

import tokenwire
from tests.support import devices
from tests.support.devices import PATHS, TINY
from tests.support.models.scripted import CONTEXT, MODEL_TYPE, prompt_for
from tests.support.server import Server


def test_model_info(scripted, checkpoints, path):
    info = scripted.client.info()
    assert (info.model, info.model_type) == (str(checkpoints["scripted"]), MODEL_TYPE)
    assert (info.backend, info.runner) == (("generate", "") if path == "generate" else ("batching", path))
    assert path in info.backend_reason
    assert bool(info.instruction_set) == (path == "native")
    assert (info.context_tokens, info.dtype, len(info.eos_token_ids)) == (CONTEXT, "float32", 3)
    assert info.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    defaults = info.default_sampling
    assert (defaults.max_new_tokens, defaults.temperature, defaults.top_k, defaults.top_p) == (None, 0, 50, 1)
    assert (info.limits.max_queued, info.limits.max_prompt_logprobs) == (256, CONTEXT)


def test_nothing_has_stepped_down(tiny, path):
    info = tiny.client.info()
    assert info.device == ("cuda:0" if devices.REAL_GPU else "cpu")
    assert ("Triton kernels and CUDA graphs" in info.backend_reason) == (
        bool(devices.GPU) and path == "torch"
    )


def test_generation_config_sets_defaults_that_a_request_can_undo(checkpoints, tiny_reference, path, tmp_path):
    folder = shutil.copytree(checkpoints[TINY], tmp_path / "model")
    plain = tiny_reference.answer({"prompt": "Hello"})
    settings = {"do_sample": False, "max_new_tokens": 12, "repetition_penalty": 1.9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with Server(folder, *PATHS[path]) as server:
        assert server.client.info().default_sampling.temperature == 0
        penalised = tiny_reference.answer({"prompt": "Hello"}, repetition_penalty=1.9)
        penalised.check(server.client.generate("Hello", top_logprobs=0))
        plain.check(server.client.generate("Hello", top_logprobs=0, repetition_penalty=1))


def test_summary(scripted):
    summary = scripted.client.generate(prompt_for("json"), request_id="mine").summary
    assert (summary.request_id, summary.usage.prompt_tokens, summary.usage.completion_tokens) == (
        "mine",
        5,
        5,
    )
    timings = summary.timings
    assert 0 < timings.queue_seconds < timings.first_token_seconds < timings.total_seconds
    made = {scripted.client.generate("a").summary.request_id for _ in range(2)}
    assert len(made - {""}) == 2


def test_the_async_client(scripted):
    async def ask():
        async with tokenwire.AsyncClient(scripted.address) as client:
            streamed = [chunk.text async for chunk in client.stream(prompt_for("thai"))]
            return "".join(streamed), (await client.generate(prompt_for("json"))).text

    assert asyncio.run(ask()) == ("สวัสดีครับ", '{"a":1}')
