"""Images reach the model from every client, and bad ones are refused by name."""

import asyncio
import base64
import json
import os
import shutil
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from unittest.mock import patch

import grpc
import openai
import PIL.Image
import pytest

import tokenwire
from tests.http.clients import HELLO, MESSAGES, call, openai_client, serve
from tests.support.models.images import ImageReference, ask, picture, save_image_model, user
from tests.support.processes import BIN, run
from tests.support.server import PATIENCE, Server, wait_until
from tokenwire import InvalidRequestError, TokenwireError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.api.errors import StartupError
from tokenwire_server.hf.vision import reader
from tokenwire_server.hf.vision.cache import ImageCache
from tokenwire_server.models.weights.safetensors import SavedTensor

PICTURE = picture(0)
CHAT = [user(PICTURE, "What?")]
URL = "data:image/png;base64," + base64.b64encode(PICTURE).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_image_model("qwen3_vl", tmp_path_factory.mktemp("qwen3_vl"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--max-buffer-bytes", "128MiB") as server:
        yield server


def claiming(width, height):
    """A PNG whose header has that size. Decoding it would fail."""
    header = b"IHDR" + struct.pack(">II", width, height) + PICTURE[24:29]
    return PICTURE[:12] + header + struct.pack(">I", zlib.crc32(header)) + PICTURE[33:]


def test_every_client_gets_transformers_answer(folder, server, tmp_path):
    answer = ImageReference.of("qwen3_vl", folder).about(CHAT)
    (path := tmp_path / "picture.png").write_bytes(PICTURE)
    parts = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "What?"}]
    for chat in (CHAT, [user(path, "What?")], [user(*parts)]):
        answer.check(ask(server.client, chat))
    assert list(server.client.tokenize(messages=CHAT).token_ids) == answer.prompt_ids

    async def ask_later():
        async with tokenwire.AsyncClient(server.address, timeout=PATIENCE) as client:
            return await ask(client, CHAT)

    answer.check(asyncio.run(ask_later()))
    client, options = openai_client(server), {"model": str(folder), "temperature": 0}
    reply = client.chat.completions.create(messages=[user(*parts)], max_tokens=12, **options)
    assert reply.choices[0].message.content == answer.text
    source = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
    body = {"messages": [user({"type": "image", "source": source}, parts[1])], **options}
    assert call(server, MESSAGES, body | {"max_tokens": 12}).json["content"][0]["text"] == answer.text
    del body["temperature"]
    assert call(server, f"{MESSAGES}/count_tokens", body).json["input_tokens"] == len(answer.prompt_ids)
    parts = [
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"type": "input_text", "text": "What?"},
    ]
    assert (
        client.responses.create(input=[user(*parts)], max_output_tokens=12, **options).output_text
        == answer.text
    )
    flags = ["--address", server.address, "--image", path, "--temperature=0", "--max-new-tokens=12", "--json"]
    for command in (["generate", "What?"], ["chat"]):
        shown = run(BIN / "tokenwire", *command, *flags, input="What?\n")
        assert json.loads(shown.stdout)["token_ids"] == answer.token_ids


def test_exif_rotation_is_honoured(server):
    (exif := PIL.Image.Exif())[274], file = 6, BytesIO()
    PIL.Image.open(BytesIO(PICTURE)).rotate(90, expand=True).save(file, "PNG", exif=exif)
    assert ask(server.client, [user(file.getvalue(), "What?")]).logprobs == ask(server.client, CHAT).logprobs


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF", "BMP"])
def test_each_format_is_read(folder, server, kind):
    chat = [user(picture(1, kind=kind))]
    ImageReference.of("qwen3_vl", folder).about(chat, 1).check(ask(server.client, chat, 1))


ANIMATED = picture(0, kind="GIF", save_all=True, append_images=[PIL.Image.new("RGB", (160, 96))])
REFUSALS = {
    "is not a JPEG, PNG": [user(picture(0, kind="TIFF"))],
    "is not a JPEG": [user(b"")],
    "is damaged": [user(PICTURE[:200])],
    "is animated": [user(ANIMATED)],
    "has 81000000 pixels, and the limit": [user(claiming(9000, 9000))],
    "has too many pixels": [user(claiming(60000, 60000))],
    "has 24000000 pixels on one side, and the limit is 16384": [user(claiming(1, 24_000_000))],
    "processor refused it": [user(picture(0, 600, 2))],
    "only a user's message": [{"role": "system", "content": [PICTURE]}, *HELLO],
}


@pytest.mark.parametrize("problem", REFUSALS)
def test_a_bad_image_is_refused_by_name(server, problem):
    with pytest.raises(InvalidRequestError, match=problem) as refusal:
        ask(server.client, REFUSALS[problem])
    assert (refusal.value.code, refusal.value.field) == (
        "INVALID_ARGUMENT",
        "chat.messages[0].parts[0].image",
    )


@pytest.mark.parametrize(
    ("images", "problem"),
    [
        ([PICTURE] * 65, "has 65 images"),
        ([claiming(8000, 8000)] * 5, "pixels in all of its images"),
        ([claiming(8000, 8000)], "the images would take more than"),
        ([claiming(2500, 2000)], "the images would take more than"),
        ([PICTURE] * 64, "the context of 1024"),
    ],
)
def test_sizes_are_limited(server, images, problem):
    with pytest.raises(TokenwireError, match=problem):
        ask(server.client, [user(*images)])


@pytest.mark.parametrize(
    ("message", "problem"),
    [({"content": "a", "parts": [{"text": "b"}]}, "cannot go with content"), ({"parts": [{}]}, "set one of")],
)
def test_parts_are_checked(server, message, problem):
    with pytest.raises(grpc.RpcError, match=problem):
        server.stub.Generate(pb.GenerateRequest(chat={"messages": [{"role": pb.ROLE_USER, **message}]}))


def test_only_data_urls_are_read(server):
    for url, problem in [(f"http://{server.http_address}/health", "fetche"), (URL[:-1] + "!", "not valid")]:
        chat = [user({"type": "image_url", "image_url": {"url": url}})]
        with pytest.raises(openai.BadRequestError, match=rf"content\[0\].image_url.url: .*{problem}"):
            openai_client(server).chat.completions.create(model="", messages=chat)
        with pytest.raises(ValueError, match=problem):
            ask(server.client, chat)


def test_score_takes_an_image_and_no_candidate_that_adds_image_tokens(folder, server):
    reference = ImageReference.of("qwen3_vl", folder)
    (score,) = server.client.score(messages=CHAT, candidates=["A rug."]).scores
    assert list(score.token_logprobs) == pytest.approx(reference.reply_logprobs(CHAT, "A rug."), abs=3e-4)
    with pytest.raises(InvalidRequestError, match=r"candidates\[1\].*image tokens"):
        server.client.score(messages=CHAT, candidates=["a", [reference.model.config.image_token_id, 5]])


def test_a_typed_image_token_stays_text(server):
    typed = "<|vision_start|><|image_pad|><|vision_end|>"
    counts = [
        ask(server.client, [user(PICTURE, text)], 1).summary.usage.prompt_tokens for text in ("", typed)
    ]
    assert counts[1] - counts[0] == len(typed)  # a token is a byte


def test_truncation_drops_whole_images_with_their_turns(server):
    chat = [user(picture(5, 256, 256), "a" * 930), {"role": "assistant", "content": "b"}, *CHAT]
    reply = ask(server.client, chat, truncation="keep_end")
    assert reply.summary.usage.truncated_prompt_tokens > 930 + 64
    assert reply.logprobs == ask(server.client, CHAT).logprobs


def test_text_is_served_while_the_tower_runs_and_an_image_is_encoded_once(server, monkeypatch):
    runs, running, released, run_tower = [], threading.Event(), threading.Event(), reader.run_tower

    def held(*arguments):
        runs.append(running.set())
        released.wait(PATIENCE)
        return run_tower(*arguments)

    monkeypatch.setattr(reader, "run_tower", held)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, server.client, [user(picture(6))])
        assert running.wait(PATIENCE)
        assert ask(server.client, HELLO).token_ids
        assert not waiting.done()
        released.set()
        assert waiting.result().logprobs == ask(server.client, [user(picture(6))]).logprobs
    assert len(runs) == 1
    ask(server.client, [user(picture(6))], cache_salt="another")
    assert len(runs) == 2


@pytest.mark.parametrize(("most_bytes", "decodes"), [(2**20, 1), (1000, 2)])
def test_a_new_image_is_decoded_once_unless_its_pixels_are_too_large_to_keep(
    server, monkeypatch, most_bytes, decodes
):
    monkeypatch.setattr("tokenwire_server.hf.vision.cache._MOST_PIXEL_BYTES", most_bytes)
    with patch.object(reader.files, "decode", wraps=reader.files.decode) as decode:
        ask(server.client, [user(picture(100 + decodes))], 1)
    assert decode.call_count == decodes


def test_tokenize_stops_reading_images_at_its_deadline(server, monkeypatch):
    read, released, decode = [], threading.Event(), reader.files.decode

    def held(image):
        read.append(image.data)
        released.wait(PATIENCE)
        return decode(image)

    monkeypatch.setattr(reader.files, "decode", held)
    with pytest.raises(tokenwire.DeadlineExceededError):
        server.client.tokenize(messages=[user(picture(7), picture(8), picture(9))], timeout=1)
    wait_until(lambda: not server.open_calls)
    server.client.tokenize("Hi")  # the engine process has now been told that the call is over
    released.set()
    server.client.tokenize(messages=[user(picture(10))])  # on the same thread, so after the first has ended
    assert read[-1] == picture(10)
    assert picture(8) not in read


@pytest.mark.parametrize("tokenizers_file", ["tokenizer_config.json", "chat_template.jinja"])
def test_the_processors_template_goes_before_a_tokenizers_for_text_alone(
    folder, server, tmp_path, tokenizers_file
):
    copy = shutil.copytree(folder, tmp_path / "model")
    jinja, config = copy / "chat_template.jinja", copy / "tokenizer_config.json"
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": jinja.read_text()}))
    text_only = "{{ messages[0].content }}"
    if tokenizers_file == jinja.name:
        jinja.write_text(text_only)
    else:
        jinja.unlink()
        config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": text_only}))
    with Server(copy, "--backend", "generate") as other:
        assert other.client.tokenize(messages=CHAT) == server.client.tokenize(messages=CHAT)
        text = other.client.tokenize(messages=HELLO).rendered_prompt
    stock = server.client.tokenize(messages=HELLO).rendered_prompt
    assert text == (HELLO[0]["content"] if tokenizers_file == jinja.name else stock)


def test_text_parts_reach_the_template_apart_from_every_api(folder, server):
    expected = server.client.tokenize(messages=[{"role": "user", "content": "ab"}])
    assert server.client.tokenize(messages=[user("a", "b")]) == expected
    client, options = openai_client(server), {"model": str(folder)}
    chat, items = (
        [user(*({"type": kind, "text": text} for text in "ab"))] for kind in ("text", "input_text")
    )
    counts = {
        client.chat.completions.create(messages=chat, max_tokens=1, **options).usage.prompt_tokens,
        client.responses.create(input=items, max_output_tokens=1, **options).usage.input_tokens,
    }
    assert counts == {len(expected.token_ids)}


def test_the_cache_drops_the_least_recently_used():
    cache, computed = ImageCache(25_000), []
    for key in "abacab":
        cache.get(key, lambda key=key: computed.append(key), lambda _: 10_000)
    assert computed == list("abcb")


def test_the_tower_loads_at_the_first_image_unless_images_are_on(folder, server, tmp_path, caplog):
    copy, flags = shutil.copytree(folder, tmp_path / "model"), ["--backend", "generate"]
    with Server(copy, *flags) as lazy, Server(copy, *flags, "--images", "on") as eager:
        (weights := copy / "model.safetensors").write_bytes(weights.read_bytes()[:-4096] + bytes(4096))
        assert ask(eager.client, CHAT).token_ids == ask(server.client, CHAT).token_ids
        with pytest.raises(TokenwireError, match="cannot take images") as refusal:
            ask(lazy.client, CHAT)
        assert refusal.value.code == "FAILED_PRECONDITION"
        assert "files have changed since start-up" in caplog.text
        assert ask(lazy.client, HELLO).token_ids == ask(server.client, HELLO).token_ids


def test_a_file_that_is_cut_while_the_tower_loads_leaves_text_served(folder, tmp_path, monkeypatch, caplog):
    copy, read = shutil.copytree(folder, tmp_path / "model"), SavedTensor.read

    def cutting(saved):
        os.truncate(saved.path, 4096)
        return read(saved)

    with Server(copy, "--backend", "generate") as lazy:
        monkeypatch.setattr(SavedTensor, "read", cutting)
        with pytest.raises(TokenwireError, match="cannot take images"):
            ask(lazy.client, CHAT)
        assert "changed while it was being loaded" in caplog.text
        assert ask(lazy.client, HELLO).token_ids


def test_a_server_without_images_says_why(folder, checkpoints):
    for model, flags, reason in [
        (folder, ["--images=off"], "images off"),
        (checkpoints["llama"], [], "only text"),
    ]:
        with (
            Server(model, "--backend=generate", *flags) as server,
            pytest.raises(InvalidRequestError, match=reason),
        ):
            ask(server.client, CHAT)
    with pytest.raises(StartupError, match="--images on: this model takes only text"):
        Server(checkpoints["llama"], "--backend=generate", "--images=on")
