"""Whether drafts are worth giving up overlap.

A draft needs its sequence's last token, so the device must idle while the host reads that token and prepares
the next step. How long that takes depends on the card, the model and the load, so it is measured.
"""

_SMOOTHING = 0.3  # the newest step's weight


class IdleCost:
    """Both times are moving averages, as fractions of the device's time without drafts."""

    def __init__(self) -> None:
        self._saved = 0.0  # by drafts
        self._idle = 0.0  # the host's work, which overlap would hide; 0 on a runner without overlap
        self._gain = 1.0

    @property
    def drafts_pay(self) -> bool:
        return self._saved > self._idle

    def could_pay(self, gain: float) -> bool:
        return _saving(gain) > self._idle

    def note_gain(self, gain: float) -> None:
        """Take the speed-up on the device that a step's drafts promise, whether or not they will be run."""
        self._saved += _SMOOTHING * (_saving(gain) - self._saved)
        self._gain = gain

    def note_times(self, seconds: float, waited: float, was_ahead: bool, had_drafts: bool) -> None:
        """Take the host's time for that step, and the part of it spent waiting for the device.

        A step that `was_ahead` was queued behind another, so the device was at work throughout.
        """
        device = seconds if was_ahead else waited * (self._gain if had_drafts else 1)
        if waited:
            self._idle += _SMOOTHING * (min(1, (seconds - waited) / device) - self._idle)


def _saving(gain: float) -> float:
    return 1 - 1 / gain
