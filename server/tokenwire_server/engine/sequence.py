"""A request's tokens as the scheduler and the KV cache see them."""

from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.drafting import Drafter


class Sequence:
    """A prompt and its reply so far, of which the first `computed` tokens are in its blocks."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = list(job.request.prompt_ids)
        adapter = job.request.adapter
        self.adapter_version = adapter.version if adapter else 0
        self.adapter_weights = adapter.weights if adapter else None
        self.drafter: Drafter | None = None
        self.may_draft = True
        # Only the KVCache changes these.
        self.computed = 0
        self.blocks: list[int] = []
        self.prefix_keys: list[bytes] = []  # the root's, then those of its full blocks, as far as needed
        self.rope_offset = 0

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.drafter:
            self.drafter.append(token_id)
