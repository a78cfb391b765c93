"""`tokenwire completion`."""

from tests.client.support.pseudo_terminal import on_terminal


def test_bash_completes_at_the_tab_key(cli, server, tmp_path):
    status, script, stderr = cli("completion", "bash", env={"TOKENWIRE_ADDRESS": "not an address"})
    assert (status, stderr, server.calls) == (0, "", [])
    (tmp_path / "script").write_text(script)
    (tmp_path / "my rows.csv").touch()
    completions = {
        "cha\t--no-hi\t": "chat --no-history",
        "adapters unl\t": "adapters unload",
        "generate --truncation keep_e\t": "generate --truncation keep_end",
        "batch my\t-o scr\t--format pa\t": "batch my rows.csv -o script --format parquet",
    }
    with on_terminal(["bash", "--norc", "--noprofile"], HOME=str(tmp_path), PS1="ready ") as terminal:
        terminal.expect("ready ")
        terminal.type('cd; source ./script; tokenwire() { echo "ran $*."; }\n')
        for typed, completed in completions.items():
            terminal.expect("ready ")
            terminal.type(f"tokenwire {typed}\n")
            terminal.expect(f"ran {completed}.")


def test_zsh_gets_its_own_script(cli):
    status, script, _ = cli("completion", "zsh")
    assert (status, script.splitlines()[0]) == (0, "#compdef tokenwire")
