"""The page at GET /, in a real browser."""

import re

import pytest

from tests.http.clients import call, serve
from tests.support.browser import PHONE, scrolls_sideways
from tests.support.models.images import picture, save_image_model
from tests.support.models.scripted import save_thinker
from tests.support.server import wait_until

expect = pytest.importorskip("playwright.sync_api").expect

KEY, ADMIN_KEY = "the-key", "the-admin-key"
THOUGHT, ANSWER = "<b>Hm</b>", ['<img src="x"', " onerror=alert(1)>&amp;", "🦙" + "w" * 200]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It needs a key, and its thought and its answer are markup."""
    folder = save_thinker(tmp_path_factory.mktemp("page"), [THOUGHT], ANSWER)
    (folder / "keys").write_text(KEY)
    with serve(folder, "--api-key-file", folder / "keys", "--speculation", "off", api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def tuned(fine_tunes, tmp_path_factory):
    """A served adapter with its base, and no API keys, so that the Origin guard is on."""
    keys, lora, other = tmp_path_factory.mktemp("page") / "keys", fine_tunes["lora"], fine_tunes["rslora"]
    keys.write_text(ADMIN_KEY)
    flags = ["--serve-base", "--adapter", f"other={other.folder}", "--admin-key-file", keys]
    flags += ["--adapter-root", lora.folder, "--adapter-root", other.folder]
    with serve(lora.folder, *flags, admin_key=ADMIN_KEY) as server:
        yield server


def visit(page, server, key=None):
    page.goto(f"http://{server.http_address}/")
    if key:
        expect(page.locator("#problem")).to_have_text("Enter this server's API key above.")
        page.keyboard.type(f"{key}\n")
    expect(page.locator("#models select").first).not_to_be_empty()
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()


def configure(page, **values):
    page.locator("#settings").evaluate("details => details.open = true")
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(str(value))


def ask(page, text):
    """Sends a turn, and returns its cards once they have ended."""
    turn = page.locator(".turn").nth(page.locator(".turn").count())
    page.locator("#prompt").fill(text)
    page.keyboard.press("Enter")
    expect(turn).to_be_visible()
    expect(page.locator("#send")).to_be_enabled()
    return turn.locator(".reply")


def said(text):
    return {"role": "user", "content": text}


def test_three_models_answer_side_by_side_and_each_goes_on_from_its_own_reply(page, tuned):
    visit(page, tuned)
    page.get_by_label("Compare with").select_option("@base")
    page.get_by_label("And with").select_option("other")
    options = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "seed": 3}
    configure(page, max_tokens=8, **options)
    first, second = ask(page, "One"), ask(page, "Two")

    assert len(set(first.locator(".answer").all_text_contents())) == 3
    assert len({card.bounding_box()["y"] for card in first.all()}) == 1
    for index, adapter in enumerate(["", "@base", "other"]):
        chat = [said("One")]
        for cards in (first, second):
            reply = tuned.client.generate(messages=chat, adapter=adapter, max_new_tokens=8, **options)
            assert cards.nth(index).locator(".answer").text_content() == reply.text
            assert cards.nth(index).locator(".version").text_content().endswith(reply.summary.fingerprint[:8])
            chat += [reply.message, said("Two")]
    expect(first.last.locator(".version")).to_contain_text("version 2")
    figures = first.last.locator(".figures").text_content()
    assert re.fullmatch("8 tokens .*first after .* s\ncut by max tokens", figures)


def test_a_replaced_adapter_shows_its_version_and_an_unloaded_one_fails_alone(page, tuned, fine_tunes):
    tuned.client.load_adapter("brief", fine_tunes["rslora"].folder)
    visit(page, tuned)
    page.get_by_label("Compare with").select_option("brief")
    configure(page, max_tokens=2)
    version = tuned.client.load_adapter("brief", fine_tunes["rslora"].folder).version
    expect(ask(page, "One").last.locator(".version")).to_contain_text(f"version {version}")
    tuned.client.unload_adapter("brief")
    served, unloaded = ask(page, "Two").all()
    expect(served.locator(".figures")).to_contain_text("2 tokens")
    expect(unloaded.get_by_role("alert")).to_contain_text("there is no model 'brief'")


def test_a_reply_shows_its_own_fingerprint_if_the_adapter_changed_after_the_listing(page, tuned, fine_tunes):
    def replace_first(route):
        tuned.client.load_adapter("brief", fine_tunes["lora"].folder)
        route.continue_()

    tuned.client.load_adapter("brief", fine_tunes["rslora"].folder)
    visit(page, tuned)
    page.locator("#models select").first.select_option("brief")
    configure(page, max_tokens=2)
    page.route("**/v1/chat/completions", replace_first)
    expect(ask(page, "One").locator(".version")).to_have_text(tuned.client.info().fingerprint[:8])


def test_the_keyboard_alone_gives_a_key_and_gets_text_that_stays_text_on_a_phone(page, thinker, requests):
    page.set_viewport_size(PHONE)
    page.goto(f"http://{thinker.http_address}/")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.locator("#problem")).to_have_text("The server does not accept this API key.")
    visit(page, thinker, KEY)
    page.keyboard.type("<i>Hi")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("there\n")

    expect(page.get_by_role("status")).to_have_text("The replies have ended.")
    assert page.locator(".text:not(.figures)").all_text_contents() == [
        "<i>Hi\nthere",
        THOUGHT,
        "".join(ANSWER),
    ]
    assert page.locator(".text *").count() == 0
    assert not scrolls_sideways(page)
    assert requests[-1].options.sampling == {}  # the server's defaults
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
    assert KEY not in page.url


@pytest.mark.parametrize("how", ["button", "key"])
def test_a_reply_streams_until_it_is_stopped(page, thinker, how):
    visit(page, thinker, KEY)
    with thinker.steps(hold_at=5) as steps:
        page.keyboard.type("Hi\n")
        steps.wait_until_held()
        expect(page.locator(".answer")).to_have_text(ANSWER[0])
        if how == "button":
            page.get_by_role("button", name="Stop").click()
        else:
            page.keyboard.press("Escape")
        expect(page.locator(".figures")).to_contain_text("stopped")
        wait_until(lambda: not thinker.open_calls)
    expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator(".answer")).to_have_text(ANSWER[0])


def test_errors_are_shown_and_the_prompt_is_kept(page, thinker, requests):
    visit(page, thinker, KEY)
    expect(ask(page, "x" * 200).get_by_role("alert")).to_contain_text("the prompt is too long")
    expect(page.locator("#prompt")).to_have_value("x" * 200)
    with thinker.steps(failing=range(3, 9)):
        expect(ask(page, "Hi").get_by_role("alert")).to_contain_text("the server's log has the details")
    assert len(requests[-1].input.messages) == 1  # a turn that failed is left out

    configure(page, top_p=7)
    page.get_by_text("Settings").click()
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_label("Top-p")).to_be_focused()
    assert len(requests) == 2


def test_a_raw_prompt_and_a_new_chat_have_no_history(page, thinker, requests):
    visit(page, thinker, KEY)
    ask(page, "One")
    page.get_by_role("button", name="New chat").click()
    configure(page)
    page.get_by_label("System prompt").fill("Be")
    ask(page, "Two")
    assert [message.content for message in requests[-1].input.messages] == ["Be", "Two"]
    page.get_by_label("Raw prompt").check()
    ask(page, "Three")
    assert requests[-1].input == "Three"


def test_a_picture_reaches_the_model(page, tmp_path):
    with serve(save_image_model("qwen3_vl", tmp_path)) as server:
        visit(page, server)
        configure(page, max_tokens=8, temperature=0)
        file = {"name": "a.png", "mimeType": "image/png", "buffer": picture(0)}
        page.locator("#picture").set_input_files(file)
        expect(page.get_by_alt_text("The attached picture")).to_be_visible()
        shown = ask(page, "What?").locator(".answer").text_content()
        chats = ([said([picture(0), "What?"])], [said("What?")])
        seen, unseen = (
            server.client.generate(messages=chat, max_new_tokens=8, temperature=0) for chat in chats
        )
    assert shown == seen.text != unseen.text


def test_the_files_need_no_key_and_the_guards_still_hold(thinker, tuned):
    response = call(thinker, "/")
    assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert (response.status, call(thinker, "/page/models").status) == (200, 401)
    assert call(thinker, "/page/../routes.py").status == 404
    for path in ("/", "/page/models"):
        for headers in ({"host": "stranger.example"}, {"origin": "https://stranger.example"}):
            assert call(tuned, path, headers=headers).status == 403
