"""The settings that forbid or force a skip, whatever the threshold would say."""

import math
from collections.abc import Callable, Mapping

from ...base.notices import Notice
from ...base.wording import counted
from .settings import BlockSettings, DBCacheSettings


class SkipLimits:
    """Applies the warm-up, the range of sigmas, the step mask and the caps on skips to one run."""

    def __init__(
        self, settings: BlockSettings, steps: int, sigma_at: Callable[[float], float]
    ) -> None:
        """`sigma_at` gives the sigma at a share of the model's whole schedule."""
        # Only DBCache has a mask and caps. In its defaults they are all off.
        self._dbcache = settings if isinstance(settings, DBCacheSettings) else DBCacheSettings()
        self._mask = self._dbcache.mask
        self._warmup_steps = settings.warmup(steps)
        self._max_sigma = sigma_at(settings.start_percent) if settings.start_percent else math.inf
        self._min_sigma = sigma_at(settings.end_percent) if settings.end_percent < 1 else 0.0

        self.notices: list[Notice] = []
        if self._mask and len(self._mask) != steps:
            text = f"step_mask has {counted(len(self._mask), 'step')} and the run has {steps}."
            if len(self._mask) < steps:
                notice = Notice("step_mask_too_short", f"{text} The threshold decided the rest.")
            else:
                notice = Notice("step_mask_too_long", f"{text} Its end was not used.")
            self.notices.append(notice)

    def reason_to_compute(
        self, step: int, sigma: float, change_by_skipped_step: Mapping[int, float]
    ) -> str:
        """Return the name of the first setting that forbids a skip in this step, or "" if none."""
        if step < self._warmup_steps:
            return f"the warm-up of {self._warmup_steps}"
        if sigma > self._max_sigma:
            return "start_percent"
        if sigma < self._min_sigma:
            return "end_percent"
        if step < len(self._mask) and self._mask[step] == "1":
            return "step_mask"

        other_skips = dict(change_by_skipped_step)
        other_skips.pop(step, None)
        skips_in_a_row = 0
        while step - 1 - skips_in_a_row in other_skips:
            skips_in_a_row += 1
        if 0 < self._dbcache.max_skips <= len(other_skips):
            return "max_skips"
        if 0 < self._dbcache.max_skips_in_a_row <= skips_in_a_row:
            return "max_skips_in_a_row"
        if 0 < self._dbcache.max_total_change <= sum(other_skips.values()):
            return "max_total_change"
        return ""

    def forces_skip(self, step: int) -> bool:
        """Return whether a step that may be skipped is skipped, whatever its change."""
        return self._dbcache.mask_mode == "static" and step < len(self._mask)
