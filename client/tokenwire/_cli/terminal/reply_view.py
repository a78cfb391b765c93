"""Shows a streamed reply: its text on stdout, and its reasoning on stderr, so a pipe gets just the answer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tokenwire import Chunk
from tokenwire._cli import terminal

Write = Callable[[str], None]
Block = Callable[[], AbstractContextManager[Write]]


@contextmanager
def reply_view(text_block: Block) -> Iterator[Callable[[Chunk], None]]:
    """Yields a function that shows a chunk. One block is open at a time, as they may share a terminal."""
    opened: dict[Block, Write] = {}
    with ExitStack() as stack:

        def show(chunk: Chunk) -> None:
            for block, text in ((terminal.reasoning_block, chunk.reasoning), (text_block, chunk.text)):
                if not text:
                    continue
                if block not in opened:
                    stack.close()
                    opened.clear()
                    opened[block] = stack.enter_context(block())
                opened[block](text)

        yield show
