import pytest

from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.request import Options, Truncation
from tokenwire_server.config.reading import read_config

# Files like this are kept by users, so it must read the same in every release.
EVERY_KIND_OF_VALUE = '''\
model = "model"
max-running = 3
kv_cache_bytes = "1MiB"
drain_seconds = 1.5
strip = true
chat_template = "chat.jinja"
system_prompt = """
مرحبا بكم
second line"""

[adapter]
near = "model"
far = "our-team/tuned"

[defaults]
top_p = 1
stop = "\\n"
logit_bias = { 7 = -1.5 }
echo_prompt = true

[fixed]
seed = 0
truncation = "keep_end"
'''


def read(tmp_path, data, *flags, **variables):
    (tmp_path / "site.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_config(["--config", str(tmp_path / "site.toml"), *flags], variables)


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("max-running", "Max-Running").replace("[fixed]", "[FIXED]").encode(),
    ],
    ids=["utf-8", "bom", "crlf", "utf-16", "letter case"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "model").mkdir()
    (tmp_path / "chat.jinja").write_bytes(save("{{ 'سلام' }}\nend"))
    config = read(tmp_path, save(EVERY_KIND_OF_VALUE))
    assert (config.model, config.max_running, config.kv_cache_bytes) == (str(tmp_path / "model"), 3, 2**20)
    assert (config.drain_seconds, config.strip, config.chat_template) == (1.5, True, "{{ 'سلام' }}\nend")
    assert config.system_prompt == "مرحبا بكم\nsecond line"
    assert config.adapter == (("near", str(tmp_path / "model")), ("far", "our-team/tuned"))
    assert config.defaults == Options(
        {"top_p": 1, "stop": ["\n"], "logit_bias": {7: -1.5}}, {"echo_prompt": True}
    )
    assert config.fixed == Options({"seed": 0}, {}, Truncation.KEEP_END)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    text = 'model = "m"\nthreads = 1\nmax_queued = 1\nmax_running = 1\nadapter = ["a=x"]'
    variables = {"TOKENWIRE_THREADS": "2", "TOKENWIRE_MAX_QUEUED": "2", "TOKENWIRE_ADAPTER": "b=y,c=z"}
    config = read(tmp_path, text, "--threads", "3", **variables)
    assert (config.threads, config.max_queued, config.max_running) == (3, 2, 1)
    assert config.adapter == (("b", "y"), ("c", "z"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("system_promt = 'a'", "'system_promt' is not a known key; did you mean system_prompt"),
        ("[default]\ntop_k = 1", "did you mean defaults"),
        ("temperature = 1", r"belongs in the \[defaults\] or the \[fixed\] table"),
        ("[defaults]\ntemprature = 1", "unknown key 'temprature'; did you mean temperature"),
        ("[defaults]\nstrip = true", "move it to the top of the file"),
        ("[defaults]\ndo_sample = false", "set temperature = 0"),
        ("[defaults]\ntemperature = '0.7'", "temperature must be a number, got '0.7'"),
        ("[defaults]\ntop_k = true", "top_k must be a whole number"),
        ("[fixed]\ntop_p = nan", r"\[fixed\] top_p must be from 0 to 1"),
        ("[defaults]\nstop = ['']", "must not be empty"),
        ("[defaults]\ntruncation = 'left'", "must be 'refuse', 'keep_start' or 'keep_end'"),
        ("[defaults]\nmin_p = true", "min_p must be a number, got True"),
        ("[defaults]\nmin_p = " + "9" * 400, "min_p must be"),
        ("[defaults]\nseed = 9223372036854775808", "seed must be less than 9223372036854775808"),
        ("[defaults]\nstop = ['a', 1]", "stop must be a valid string, got 1"),
        ("[defaults]\nlogit_bias = { yes = 1 }", "logit_bias must be a whole number, got 'yes'"),
        ("[adapter]\nsql = 1", "'adapter' must be a valid string, got 1"),
        ("threads = true", "'threads' must be .*, got True"),
        ("[defaults]\nseed = 1\n[fixed]\nseed = 2", "sampling.seed is in both"),
        ("defaults = 1", "must be a table"),
        ("strip = 'no'", "must be true or false"),
        ("model = ['a']", r"'model' must be a valid string, got \['a'\]"),
        ("threads = 1.5", "threads must be a whole number"),
        ("max-queued = 1\nmax_queued = 2", "sets max_queued twice"),
        ("model = ", "not valid TOML"),
        ("\nthreads =\xa01", r"at line 2.*'threads =\\xa01'"),
        ("\n", "must not be an empty file"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2**20 + 1), "at most 1048576 bytes"),
        ("\nsystem_prompt = 'مرحبا'".encode("cp1256"), r"must be saved as UTF-8 \(line 2 is not\)"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        read(tmp_path, text, "--model", "m")


def test_keys_stay_out_of_the_repr_and_out_of_errors(tmp_path):
    (tmp_path / "keys").write_text("sesame")
    assert "sesame" not in repr(read(tmp_path, "model = 'm'\nadmin_key_file = 'keys'"))
    (tmp_path / "keys").write_text("open sesame")
    with pytest.raises(StartupError, match="one key a line") as caught:
        read(tmp_path, "model = 'm'\nadmin_key_file = 'keys'")
    assert "sesame" not in str(caught.value)
