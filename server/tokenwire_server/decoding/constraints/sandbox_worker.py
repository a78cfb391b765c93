"""The sandbox's subprocess: compiles the grammar on each line of stdin, and prints its error, if any.

It runs with less stack than the server's threads have, so what survives here is safe there.
"""

import json
import os
import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_STACK_BYTES = 2 * 2**20


def _compile_lines(cpu_seconds: float) -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
        matcher = LLMatcher(tokenizer, line, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        # A warning means that something is not enforced. coerce_one_of opts in to the oneOf warning.
        warnings = [text for text in matcher.get_grammar_warnings() if not text.startswith("oneOf")]
        print(json.dumps(matcher.get_error() or "\n".join(warnings)), flush=True)


def main(cpu_seconds: float, memory_bytes: int) -> None:
    os.nice(10)  # running streams get the CPU first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    threading.stack_size(_STACK_BYTES)
    print(flush=True)
    threading.Thread(target=_compile_lines, args=[cpu_seconds]).start()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
