"""A backend without the service around it, so that it needs none of the transports' packages."""

from contextlib import contextmanager
from functools import partial

import pytest

from tests.support import devices
from tokenwire_server.api.request import Adapter, Envelope, Output, Request, Sampling
from tokenwire_server.config.reading import read_config
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.engine.blocking_job import BlockingJob
from tokenwire_server.hf.lora.opening import open_adapter
from tokenwire_server.hf.lora.plain import read_plain
from tokenwire_server.hf.lora.renaming import fit_adapter
from tokenwire_server.models.files.source import Source
from tokenwire_server.prompts.vocabulary import Vocabulary
from tokenwire_server.startup.selection import start_backend


class Backend:
    def __init__(self, started):
        self.started, self.backend, self.reason = started, started.backend, started.execution.reason
        self._vocabulary = Vocabulary(started.metadata.tokenizer, started.metadata.vocabulary_rows)
        self.served = started.served_adapter and Adapter(1, started.served_adapter)

    def load(self, folder, version):
        files = fit_adapter(open_adapter(Source.find(str(folder))), self.started.metadata.tree)
        updates = read_plain(files, self.started.host.layers())
        return Adapter(version, self.started.host.prepare(updates))

    def submit(self, prompt_ids, adapter=None, **sampling):
        """Returns what waits for the whole reply."""
        sampling = Sampling(**{"temperature": 0} | sampling)
        request = Request(
            Envelope("test"), prompt_ids, sampling, Output(0), 0, 10**6, adapter=adapter or self.served
        )
        return BlockingJob(self.backend, partial(GenerationJob, request, self._vocabulary)).reply

    def check(self, *cases, new_tokens=4):
        """Each case is one of transformers' answers and an adapter. They run together."""
        waits = [
            self.submit(answer.prompt_ids, adapter, max_new_tokens=new_tokens) for answer, adapter in cases
        ]
        for (answer, _), reply in zip(cases, [wait() for wait in waits], strict=True):
            assert reply.token_ids == answer.token_ids[:new_tokens]
            logprobs = [entry.logprob for entry in reply.logprobs]
            assert logprobs == pytest.approx(answer.logprobs[:new_tokens], abs=3e-4)


@contextmanager
def backend_for(folder, *flags):
    started = start_backend(read_config(["--model", str(folder), *devices.FLAGS, *map(str, flags)], {}))
    try:
        yield Backend(started)
    finally:
        started.backend.close()
