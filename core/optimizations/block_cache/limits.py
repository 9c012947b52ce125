"""What forbids or forces a skip, before any threshold is asked."""

from collections.abc import Callable, Mapping
from itertools import count

from .settings import BlockSettings, DBCacheSettings


class Limits:
    def __init__(
        self, settings: BlockSettings, steps: int, sigma_at: Callable[[float], float]
    ) -> None:
        """`sigma_at` gives the sigma at a share of the model's whole schedule."""
        self._settings = settings if isinstance(settings, DBCacheSettings) else DBCacheSettings()
        self._warmup, self._mask = settings.warmup(steps), self._settings.mask
        self._high = sigma_at(settings.start_percent) if settings.start_percent else float("inf")
        self._low = sigma_at(settings.end_percent) if settings.end_percent < 1 else 0.0
        self.notices = []
        if self._mask and len(self._mask) != steps:
            rest = (
                "The threshold decided the rest."
                if len(self._mask) < steps
                else "Its end was not used."
            )
            self.notices.append(
                f"step_mask has {len(self._mask)} steps and the run has {steps}. {rest}"
            )

    def forbid(self, step: int, sigma: float, skipped: Mapping[int, float]) -> str:
        """The setting that makes this step compute, if any. `skipped` has the change of each skipped step so far."""
        settings, earlier = (
            self._settings,
            {at: change for at, change in skipped.items() if at != step},
        )
        in_a_row = next(back for back in count() if step - 1 - back not in earlier)
        reasons = {
            f"the warm-up of {self._warmup}": step < self._warmup,
            "start_percent": sigma > self._high,
            "end_percent": sigma < self._low,
            "step_mask": self._mask[step : step + 1] == "1",
            "max_skips": 0 < settings.max_skips <= len(earlier),
            "max_skips_in_a_row": 0 < settings.max_skips_in_a_row <= in_a_row,
            "max_total_change": 0 < settings.max_total_change <= sum(earlier.values()),
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def force(self, step: int) -> bool:
        """Whether a step that may be skipped is, whatever its change."""
        return self._settings.mask_mode == "static" and step < len(self._mask)
