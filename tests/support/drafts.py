"""Drafts that a test dictates, and a steady measure of what they cost a device."""

from tokenwire_server.engine.speculation.draft import Draft
from tokenwire_server.engine.speculation.idle_cost import IdleCost
from tokenwire_server.engine.speculation.text.source import TextSource


def dictate_drafts(patch, texts, wrong_every, length=3):
    """Draft the rest of whichever text a sequence begins, with a wrong token at every so many positions."""

    def draft(_, most, *__):
        drafts = {}
        for sequence, count in most.items():
            known = sequence.tokens[: len(sequence.tokens) - sequence.awaits_token]
            for text in (text for text in texts if text[: len(known)] == known):
                rest = [*enumerate(text)][len(known) :][: min(count, length)]
                tokens = [token_id ^ (position % wrong_every == 0) for position, token_id in rest]
                drafts[sequence] = Draft(tokens, [0.99] * len(tokens))
        return drafts

    patch.setattr(TextSource, "draft", draft)


def fix_host_time(patch, share):
    """As if the host's work for each step took this share of the device's time."""
    note = IdleCost.note_times
    patch.setattr(IdleCost, "note_times", lambda self, *_: note(self, 1, 1 - share, True, False))


def note_drafts(engine):
    """A list that gets, for each draft, whether all of it was right."""
    seen, step = [], engine.step

    def noted():
        works = step()
        seen.extend(work.sequence.computed == work.start + work.length for work in works if work.draft)
        return works

    engine.step = noted
    return seen
