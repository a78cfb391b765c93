"""A request's tokens as the scheduler and the KV cache see them."""

from tokenwire_server.decoding.beams import BeamSearch
from tokenwire_server.decoding.generation_job import GenerationJob
from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.batch import BLOCK_TOKENS
from tokenwire_server.engine.cache.blocks import block_key, root_key
from tokenwire_server.engine.speculation.draft_state import DraftState


class Sequence:
    """A prompt and its reply so far, of which the first `computed` tokens are in its blocks.

    An encoder-decoder model's tokens are the encoder's and then the decoder's. A beam search appends one
    token for each beam in each step, so its beams share their blocks and nothing is ever reordered.
    """

    def __init__(self, job: Job, number: int) -> None:
        self.job = job
        self.generation = job if isinstance(job, GenerationJob) else None  # the same job, if it samples
        self.number = number  # in the order of arrival
        self.tenant = job.tenant
        self.is_masking = False  # whether its next grammar mask is being computed on another thread
        encoder_ids, prompt_ids = job.request.encoder_ids, job.request.prompt_ids
        if self.generation and (start_id := self.generation.decoder_start_id) is not None:
            encoder_ids, prompt_ids = prompt_ids, [start_id]
        self.tokens, self.encoder_length = [*encoder_ids, *prompt_ids], len(encoder_ids)
        has_beams = job.request.sampling.num_beams > 1
        self.search = BeamSearch(self.generation) if self.generation and has_beams else None
        self.awaits_token = (
            False  # whether the last token is a placeholder for one that a step in flight samples
        )
        self.images = job.request.images.placed if job.request.images else ()
        adapter = job.request.adapter
        self.adapter_version = adapter.version if adapter else 0
        self.adapter_weights = adapter.weights if adapter else None
        self.draft_state = DraftState()
        self.may_draft = True
        # Only the KVCache changes these.
        self.computed = 0
        # A hybrid's tokens that its next decode computes again: their state was lost with a rejected draft.
        self.recomputed = 0
        self.blocks: list[int] = []
        self.prefix_keys: list[bytes] = []  # the root's, then those of its full blocks, as far as needed
        self.copied_key = b""  # of the block that its partial hit was copied from
        self.rope_offset = 0
        self.row: int | None = None  # in the persistent batch
        # Only the WindowCache changes these.
        self.window_blocks: list[int] = []  # by position, as `blocks` are, and never more than those
        self.window_start = 0  # the blocks before this index have been freed
        # Only the StateCache changes these.
        self.state_slots: list[int] = []  # the one that its next span reads, and the one that it writes
        self.snapshot_points: set[int] = set()
        self.latest_snapshot = b""

    @property
    def tokens_to_compute(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_scored_row(self) -> int:
        return self.encoder_length + self.job.first_scored_row

    @property
    def sampled_rows(self) -> int:
        """How many of the last tokens need logits for the next."""
        return len(self.search.beams) if self.search else 1

    def append(self, token_id: int) -> None:
        """Add a token, in place of the placeholder if there is one."""
        if self.awaits_token:
            self.tokens[-1], self.awaits_token = token_id, False
        else:
            self.tokens.append(token_id)

    def next_uniform(self) -> float:
        """The random number for sampling the token after the last one, which may be a placeholder."""
        return self.generation.sampler.uniform(self.awaits_token) if self.generation else 0.0

    @property
    def root_key(self) -> bytes:
        """Sequences share cached prefixes and earlier replies only if this is equal."""
        return root_key(self.job.request.envelope.cache_scope, self.adapter_version, self.rope_offset)

    def prefix_key(self, index: int) -> bytes:
        """The prefix cache's key for its block `index`, which must be full."""
        keys = self.prefix_keys
        if not keys:
            keys.append(self.root_key)
        while len(keys) < index + 2:
            start = (len(keys) - 1) * BLOCK_TOKENS
            end = start + BLOCK_TOKENS
            digests = [image.digest for image in self.images if start <= image.positions[0] < end]
            keys.append(block_key(keys[-1], self.tokens[start:end], digests))
        return keys[index + 1]

    def unsplittable_around(self, position: int) -> range | None:
        """The tokens that must share a step, and that a span would split if it stopped at `position`.

        They are a bidirectional image, an encoder's input with the decoder's first token, or the beams' last.
        """
        runs = [run for image in self.images for run in image.bidirectional]
        runs += range(self.encoder_length + 1), range(len(self.tokens) - self.sampled_rows, len(self.tokens))
        return next((run for run in runs if run.start < position < run.stop), None)
