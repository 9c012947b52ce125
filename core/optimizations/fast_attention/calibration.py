"""Makes an attention plan from one run.

The run attends in full and in windows, and keeps the same few numbers of each result. Every choice, from whatever step
it carries a value forward, can then be scored on the block's own output without running the model again.
"""

import math
from collections.abc import Hashable
from functools import lru_cache

import torch
from torch import Tensor

from ...base.plan_format import Setup
from .cached_attention import CachedAttention, Question
from .plan import BOTH, FULL, REUSE, SHARE, USUAL_WINDOW, WINDOW, AttentionPlan
from .scheduling import Order

_NUMBERS = 2048
_HIGHEST, _HALVINGS = 2.0, 10


@lru_cache(8)
def _picks(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(
        torch.randint(length, (_NUMBERS,), generator=generator).to(device) for length in shape
    )


class Recorder(CachedAttention):
    """Of a step's calls, the first positive counts, and the negative that follows it."""

    def __init__(self, share: float = USUAL_WINDOW) -> None:
        super().__init__()
        self.share = share
        self.setup = Setup("", "", ())
        self.seen: dict[tuple[int, int, int], Tensor] = {}
        """By step, side and block: `[full and windowed, numbers]`."""
        self.depth = 0
        self.grid: tuple[int, ...] = ()
        self.others = self.window = 0.0
        """What the queries outside the picture and those in windows cost, as shares of full attention."""
        self._firsts: dict[int, Hashable] = {}

    def rows(self, setup: Setup, depth: int) -> list[str]:
        """Choices under which it is asked about every block in every step."""
        setup.check()
        self.setup, self.depth = setup, depth
        return [REUSE * depth] * setup.steps

    def __call__(self, order: Order, asked: Question) -> Tensor:
        result, first = asked.full(), self._firsts.setdefault(order.call.step, order.call.key)
        self.grid, place = (
            self.grid or order.call.grid,
            (order.call.step, int(order.call.key != first), asked.block),
        )
        if (
            first in (order.call.key, order.leader)
            and order.call.grid == self.grid
            and place not in self.seen
        ):
            (windowed, pairs), total = asked.windowed(self.share), asked.picture.total
            picks = _picks(windowed.shape, windowed.device)
            self.seen[place] = torch.stack([result[:, asked.own][picks], windowed[picks]])
            self.others, self.window = 1 - windowed.shape[1] / total, pairs / total**2
        return result


class Calibration:
    def __init__(self, recorder: Recorder, cfg: float, may_share: bool) -> None:
        if not recorder.seen:
            raise ValueError(" ".join(["No attention could be measured.", *recorder.notices]))
        self._recorder = recorder
        seen = torch.full((recorder.setup.steps, 2, recorder.depth, 2, _NUMBERS), math.nan)
        for place, numbers in recorder.seen.items():
            seen[place] = numbers.float().cpu()
        self._guided = seen[:, 1, :, 0, 0].isfinite().any(1).tolist()
        seen[:, 1] = seen[:, 1].where(seen[:, 1].isfinite(), seen[:, 0])
        self._full, self._windowed = seen.unbind(3)  # [steps, sides, blocks, numbers]
        self._cfg, self._may_share, self._others, self._window = (
            cfg,
            may_share,
            recorder.others,
            recorder.window,
        )

    def choose(self, threshold: float) -> tuple[list[str], float]:
        """Step by step, each block takes the cheapest choice whose error is under the threshold.

        Also returns the share of the work that this saves.
        """
        output, residual = (
            torch.full_like(self._full[0], math.nan),
            torch.full_like(self._full[0], math.nan),
        )
        blocks, rows, spent, plain = torch.arange(output.shape[1]), [], 0.0, 0
        owed = torch.zeros(
            len(blocks)
        )  # for the window of the last full step, which only a later window needs
        for full, windowed, guided in zip(self._full, self._windowed, self._guided, strict=True):
            branches, near = 1 + guided, windowed + residual
            choices = {FULL: (full, branches), REUSE: (output, branches * self._others)}
            if self._others + 2 * self._window < 1:
                choices[WINDOW] = near, branches * (self._others + self._window)
            if guided and self._may_share:
                choices[SHARE] = full[:1].expand_as(full), 1 + self._others
                if WINDOW in choices:
                    choices[BOTH] = near[:1].expand_as(full), 2 * self._others + self._window
            letters = sorted(choices, key=lambda letter: choices[letter][1])
            results, size = (
                torch.stack([choices[letter][0] for letter in letters]),
                full[0].norm(dim=-1),
            )
            good = torch.stack(list(map(self._error, letters, results - full))) < threshold * size
            good[letters.index(FULL)] = True
            picked = good.int().argmax(0)
            rows.append("".join(letters[at] for at in picked.tolist()))
            output, fresh = results[picked, :, blocks].transpose(0, 1), full - windowed
            for block, letter in enumerate(rows[-1]):
                spent += choices[letter][1] + (
                    float(owed[block]) if letter in (WINDOW, BOTH) else 0
                )
                if letter in (FULL, SHARE):
                    residual[:, block] = fresh[:, block] if letter == FULL else fresh[0, block]
                    owed[block] = self._window * (branches if letter == FULL else 1)
                elif letter != REUSE:
                    owed[block] = 0
            plain += branches * len(blocks)
        return rows, 1 - spent / plain

    def plan(self, threshold: float, saving: float) -> tuple[AttentionPlan, float, list[str]]:
        """The plan, its threshold and notices. A `saving` above 0 is used in place of the threshold."""
        threshold, recorder = self.threshold_for(saving) if saving else threshold, self._recorder
        rows, expected = self.choose(threshold)
        short = [
            f"No threshold saves {saving:.0%}. Text, sound and references always attend in full."
        ]
        plan = AttentionPlan(recorder.setup, recorder.grid, recorder.share, tuple(rows))
        return plan, threshold, [*recorder.notices, *short * (expected < saving)]

    def threshold_for(self, saving: float) -> float:
        """About the lowest that saves this share of the work, or else the highest."""
        low, high = 0.0, _HIGHEST
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if self.choose(middle)[1] >= saving else (middle, high)
        return high

    def _error(self, choice: str, errors: Tensor) -> Tensor:
        """Guidance amplifies what the sides' errors differ by: in full for sharing, which takes guidance itself away.

        For a value that is carried forward, the root of cfg gave slightly better plans on trained miniatures.
        """
        weight = self._cfg if choice in (SHARE, BOTH) else math.sqrt(self._cfg)
        return torch.as_tensor(torch.lerp(errors[1], errors[0], weight).norm(dim=-1))
