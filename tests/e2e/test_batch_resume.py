"""`tokenwire batch` against real servers: what else than the weights keeps it from resuming."""

import shutil

from tests.support.processes import BIN, run
from tests.support.server import Server


def test_a_run_resumes_only_under_the_settings_that_it_began_with(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    (tmp_path / "in.txt").write_text("Hi\nHello\n")
    (tmp_path / "cool.toml").write_text("[defaults]\ntemperature = 0.3")
    out = tmp_path / "out.jsonl"

    def batch(*flags):
        with Server(folder, "--backend", "generate", *flags) as server:
            options = ["--max-new-tokens", "2", "--address", server.address]
            return run(BIN / "tokenwire", "batch", tmp_path / "in.txt", "-o", out, *options)

    assert batch().returncode == 0
    out.write_text(begun := "".join(out.read_text().splitlines(keepends=True)[:1]))
    refusals = [batch("--system-prompt", "Be a pirate."), batch("--config", tmp_path / "cool.toml")]
    for name, text in [
        ("chat_template.jinja", "Q: {{ messages[0].content }} A:"),
        ("generation_config.json", '{"repetition_penalty": 1.3}'),
    ]:
        saved = (folder / name).read_text()
        (folder / name).write_text(text)
        refusals.append(batch())
        (folder / name).write_text(saved)
    for result in refusals:
        assert (result.returncode, "another system prompt, template" in result.stderr) == (2, True)
    assert out.read_text() == begun
    assert (batch("--max-running", 2).returncode, out.read_text().count("\n")) == (0, 2)
