"""Remembers how long prompts have taken, to expect the same of others of their shape."""

from .prompts import QueuedPrompt

_UNKNOWN_SECONDS = 1.0
_REMEMBERED_SHAPES = 200


class Durations:
    """The latest time for each shape of prompt, in one process."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}

    def note(self, prompt: QueuedPrompt, seconds: float) -> None:
        self._seconds.pop(prompt.shape, None)
        self._seconds[prompt.shape] = seconds
        if len(self._seconds) > _REMEMBERED_SHAPES:
            del self._seconds[next(iter(self._seconds))]

    def measured(self, prompt: QueuedPrompt) -> float | None:
        return self._seconds.get(prompt.shape)

    def expected(self, prompt: QueuedPrompt) -> float:
        """Return the time of its shape, or else that of the latest prompt."""
        latest = next(reversed(self._seconds.values()), _UNKNOWN_SECONDS)
        return self._seconds.get(prompt.shape, latest)
