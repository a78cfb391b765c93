"""Incremental detokenization and stop conditions."""

import codecs
from collections.abc import Collection

from tokenwire_server.api.reply import FinishReason, TokenLogprob
from tokenwire_server.api.request import Request
from tokenwire_server.decoding.stops import StopScanner
from tokenwire_server.prompts.vocabulary import Vocabulary


class Completion:
    """Detokenizes one reply and decides when it ends.

    It works on bytes, so each token costs the same and no character is split.
    """

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        continues_prompt: bool,
        shown: Collection[int] = (),
        stops: StopScanner | None = None,
    ) -> None:
        """`shown` holds the special tokens that stay in the text even with skip_special_tokens."""
        self._skipped = vocabulary.special_ids.difference(shown) if request.output.skip_special_tokens else ()
        self._request = request
        self._vocabulary = vocabulary
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops or StopScanner(request.sampling.stop)
        self._starts_text = self._at_text_start = not continues_prompt
        self._scored_characters = 0
        self.length = 0
        self.finish_reason: FinishReason | None = None
        self.matched_stop = ""
        self.end_token = ""  # the text of the end token, if one ended the reply

    def add(self, token_id: int) -> str:
        """Append a token, and return the text that can now be sent."""
        sampling = self._request.sampling
        self.length += 1
        if token_id in self._vocabulary.end_ids and not sampling.ignore_eos:
            self.end_token = self._vocabulary.text_of(token_id)
            named = token_id in sampling.stop_token_ids or self.end_token in sampling.stop
            return self._finish_at(token_id) if named else self._finish(FinishReason.EOS)
        if token_id in sampling.stop_token_ids:
            return self._finish_at(token_id)

        text = self._feed(token_id)
        if self._stops.matched is not None:
            return text + self._finish(FinishReason.STOP)
        if self.length == sampling.max_new_tokens:
            return text + self._finish(FinishReason.MAX_TOKENS)
        if self.length == self._request.room:
            return text + self._finish(FinishReason.CONTEXT_FULL)
        return text

    def with_offset(self, entry: TokenLogprob, in_prompt: bool = False) -> TokenLogprob:
        """The entry with its `text_offset`. Call it once for each scored token, in the order of the text."""
        offset = self._scored_characters
        if entry.token_id not in self._skipped:
            piece = self._bytes_of(entry.token_id, at_start=(in_prompt or self._starts_text) and not offset)
            self._scored_characters += sum(byte & 0xC0 != 0x80 for byte in piece)  # UTF-8 lead bytes
        return entry._replace(text_offset=offset)

    def _feed(self, token_id: int) -> str:
        if token_id in self._skipped:
            name = self._vocabulary.text_of(token_id)
            # A skipped token counts only for a stop that spells it out; others match straight across it.
            wanted = any(name in stop for stop in self._request.sampling.stop)
            return self._stops.feed(name, shown=False) if wanted else ""
        piece = self._bytes_of(token_id, self._at_text_start)
        self._at_text_start = False
        return self._stops.feed(self._characters.decode(piece))

    def _bytes_of(self, token_id: int, at_start: bool) -> bytes:
        return self._vocabulary.bytes_at_start(token_id) if at_start else self._vocabulary.bytes_of(token_id)

    def _finish_at(self, stop_token_id: int) -> str:
        self.matched_stop = self._vocabulary.text_of(stop_token_id)
        return self._finish(FinishReason.STOP)

    def _finish(self, reason: FinishReason) -> str:
        text = ""
        if self._stops.matched is None:
            text = self._stops.feed(self._characters.decode(b"", final=True)) + self._stops.flush()
        if self._stops.matched is not None:
            reason, self.matched_stop = FinishReason.STOP, self._stops.matched
        self.finish_reason = reason
        return text


class Trimmer:
    """`str.strip` for a stream: trailing whitespace is held back until more text follows it."""

    def __init__(self) -> None:
        self._held: str | None = None  # None until the first visible character

    def feed(self, text: str) -> str:
        text = text.lstrip() if self._held is None else self._held + text
        visible = text.rstrip()
        if text:
            self._held = text[len(visible) :]
        return visible
