"""Keeps track of what other packs have changed in ComfyUI's own process."""

from .packs import Monkeypatch, find_monkeypatches, installed_packs


class HostMonkeypatches:
    """A worker's results count only if it has the same changes."""

    def __init__(self) -> None:
        self._known: frozenset[Monkeypatch] | None = None

    def current(self) -> frozenset[Monkeypatch]:
        known = self._known
        if known is None:
            known = self._known = find_monkeypatches(installed_packs())
        return known

    def may_have_changed(self) -> None:
        """Look again next time, since another pack's node has run."""
        self._known = None

    def why_unlike(self, in_worker: frozenset[Monkeypatch]) -> str:
        """Return which pack has changed only one of the two processes, or ""."""
        if in_worker != self.current():  # the last look may have met a passing change
            self.may_have_changed()
        difference = sorted(self.current() ^ in_worker)
        if not difference:
            return ""
        return f"{difference[0].pack} has changed {difference[0].place} in only one process"


HOST_MONKEYPATCHES = HostMonkeypatches()
