"""--check in the test process."""

from dataclasses import replace

from tokenwire_server.startup.check import command


def run_check(config):
    """With short replies: a random model never ends one, and the quantized references are slow."""
    defaults = replace(config.defaults, sampling={"max_new_tokens": 6, **config.defaults.sampling})
    return command.run_check(replace(config, defaults=defaults, threads=1))
