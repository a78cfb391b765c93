"""A plugin for runs on a card, where a skip, or a contract test on a slower path, would prove nothing."""

import re

import pytest

_FALLBACK = re.compile(r"^WARNING .*? (no .*, because .*)$", re.MULTILINE)


def _problems(stats):
    for report in stats.get("skipped", ()):
        yield f"{report.nodeid} was skipped"
    for report in stats.get("passed", ()):
        if report.nodeid.startswith("tests/contract/"):
            for fallback in _FALLBACK.findall(report.caplog):
                yield f"{report.nodeid} ran with {fallback}"


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for problem in _problems(reporter.stats) if reporter else ():
        reporter.write_line(f"\nFAILED: {problem}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
