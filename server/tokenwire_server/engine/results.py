"""The results of a step that have not been sent yet."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenwire_server.api.reply import Chunk
from tokenwire_server.decoding.job import SampledToken
from tokenwire_server.engine.sequence import Sequence


@dataclass(slots=True)
class Result:
    """What a step has for one sequence, in the order of delivery."""

    sequence: Sequence
    chunks: list[Chunk] = field(default_factory=list)
    token: SampledToken | None = None  # the sampler has moved past it, and its text is still to be made
    error: Exception | None = None


def send(results: list[Result], fail: Callable[[Sequence, Exception], None]) -> None:
    """Make the text that is missing, and then deliver all of the chunks and errors."""
    for result in results:
        if result.token and not (job := result.sequence.job).over:
            try:
                result.chunks.append(job.accept(result.token))
            except Exception as error:
                result.error = error
    # Sent together: the first chunk wakes the event loop, which then competes for the GIL.
    for result in results:
        for chunk in result.chunks:
            result.sequence.job.emit(chunk)
        if result.error:
            fail(result.sequence, result.error)
