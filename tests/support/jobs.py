"""Jobs built by hand, for tests below the service."""

from functools import cache

from tests.support.models.tokenizers import byte_level
from tokenwire_server.api.request import Envelope, Output, Request, Sampling
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.prompts.vocabulary import Vocabulary


def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer))


@cache
def byte_vocabulary():
    return vocabulary_of(byte_level())


def make_request(prompt_ids=(0,), output=None, cache_salt="", tenant="", **sampling):
    sampling = Sampling(**{"temperature": 0.7} | sampling)
    envelope = Envelope("test", cache_salt=cache_salt, tenant=tenant)
    return Request(envelope, list(prompt_ids), sampling, output or Output(), 0, 10**6)


def make_job(prompt_ids, guide=None, **options):
    """A job, and the list that receives what it delivers."""
    request, delivered = make_request(prompt_ids, **options), []
    return GenerationJob(request, byte_vocabulary(), delivered.append, guide=guide), delivered
