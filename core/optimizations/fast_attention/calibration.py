"""Makes an attention plan from one run.

The run attends both in full and in windows, and keeps the same few values of each output. Every
choice can then be scored on the block's own output without running the model again, from whatever
step it carries a value forward.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.notices import Notice
from ...base.plan_format import SamplingSetup
from .cached_attention import CachedAttention
from .inputs import AttentionInputs
from .plan import BOTH, DEFAULT_WINDOW, FULL, REUSE, SHARE, WINDOW, AttentionPlan
from .scheduling import CallSchedule

_NUM_VALUES = 2048
"""So many values of each output are recorded."""
_MAX_THRESHOLD = 2.0
_BISECTION_ROUNDS = 10

# These index the axis of CFG branches.
_POSITIVE = 0
_NEGATIVE = 1


class _RecordKey(NamedTuple):
    """Names one recorded attention."""

    step: int
    branch: int
    block: int


class _Option(NamedTuple):
    """What one choice would give in one step."""

    output: Tensor
    """It is `[branches, blocks, values]`, and NaN where nothing is there to carry forward."""
    cost: float
    """That of one block over all branches, where 1 is one full attention."""


class Choices(NamedTuple):
    """The choices that a threshold leads to."""

    rows: list[str]
    saving: float
    """The share of the attention's work that they are expected to save."""


class CalibratedPlan(NamedTuple):
    """A plan, and the threshold that it was made with."""

    plan: AttentionPlan
    threshold: float
    notices: list[Notice]


@lru_cache(8)
def _sample_indices(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Return an index that picks the same scattered values from every tensor of this shape."""
    generator = torch.Generator().manual_seed(0)
    return tuple(
        torch.randint(length, (_NUM_VALUES,), generator=generator).to(device) for length in shape
    )


class AttentionRecorder(CachedAttention):
    """Always gives full attention, and records samples of it and of windowed attention.

    Of a step's calls, it records the first positive and the negative that follows it.
    """

    def __init__(self, window: float = DEFAULT_WINDOW) -> None:
        super().__init__()
        self.window = window
        self.setup = SamplingSetup("", "", ())
        self.depth = 0
        self.grid: tuple[int, ...] = ()
        self.samples: dict[_RecordKey, Tensor] = {}
        """Each is `[full and windowed, values]`."""
        self.other_queries_cost = 0.0
        """What the queries outside the picture cost, as a share of full attention."""
        self.window_cost = 0.0
        """What the picture's queries cost in windows, as a share of full attention."""
        self._first_call_by_step: dict[int, int] = {}

    def rows(self, setup: SamplingSetup, depth: int) -> list[str]:
        """Take note of the run, and return choices that bring every block here in every step."""
        setup.check()
        self.setup = setup
        self.depth = depth
        return [REUSE * depth] * setup.steps

    def __call__(self, schedule: CallSchedule, inputs: AttentionInputs) -> Tensor:
        output = inputs.full()
        call = schedule.call
        if not self.grid:
            self.grid = call.grid
        first_key = self._first_call_by_step.setdefault(call.step, call.key)
        if call.grid != self.grid or first_key not in (call.key, schedule.positive_key):
            return output

        branch = _POSITIVE if call.key == first_key else _NEGATIVE
        record_key = _RecordKey(call.step, branch, inputs.block)
        if record_key not in self.samples:
            self._record(record_key, inputs, output)
        return output

    def _record(self, record_key: _RecordKey, inputs: AttentionInputs, output: Tensor) -> None:
        windowed = inputs.windowed(self.window)
        indices = _sample_indices(windowed.output.shape, windowed.output.device)
        picture_output = output[:, inputs.picture_rows]
        self.samples[record_key] = torch.stack([picture_output[indices], windowed.output[indices]])
        self.other_queries_cost = 1 - windowed.output.shape[1] / inputs.picture.total
        self.window_cost = windowed.pairs / inputs.picture.total**2


class Calibration:
    """Chooses for each block and step, by replaying the choices on a recorder's samples."""

    def __init__(self, recorder: AttentionRecorder, cfg: float, may_share: bool) -> None:
        if not recorder.samples:
            raise ValueError(" ".join(["No attention could be measured.", *recorder.notices]))
        self._recorder = recorder
        self._cfg = cfg
        self._may_share = may_share

        # [steps, branches, blocks, full and windowed, values]
        samples = torch.full((recorder.setup.steps, 2, recorder.depth, 2, _NUM_VALUES), math.nan)
        for (step, branch, block), values in recorder.samples.items():
            samples[step, branch, block] = values.float().cpu()
        negative = samples[:, _NEGATIVE]
        self._is_guided: list[bool] = negative[:, :, 0, 0].isfinite().any(1).tolist()
        # Where there was no negative, the positive takes its place.
        samples[:, _NEGATIVE] = negative.where(negative.isfinite(), samples[:, _POSITIVE])
        self._full, self._windowed = samples.unbind(3)  # each [steps, branches, blocks, values]

    def plan(self, threshold: float, saving: float) -> CalibratedPlan:
        """Make the plan for `threshold` or, if `saving` is above 0, one that saves that share."""
        if saving:
            threshold = self.threshold_for(saving)
        choices = self.choose(threshold)
        recorder = self._recorder
        plan = AttentionPlan(recorder.setup, recorder.grid, recorder.window, tuple(choices.rows))

        notices: list[Notice] = [*recorder.notices]
        if choices.saving < saving:
            text = (
                f"No threshold saves {saving:.0%}. "
                "Text, sound and references always attend in full."
            )
            notices.append(Notice("saving_out_of_reach", text))
        return CalibratedPlan(plan, threshold, notices)

    def threshold_for(self, saving: float) -> float:
        """Return about the lowest threshold that saves this share, or else the highest."""
        low = 0.0
        high = _MAX_THRESHOLD
        for _ in range(_BISECTION_ROUNDS):
            middle = (low + high) / 2
            if self.choose(middle).saving >= saving:
                high = middle
            else:
                low = middle
        return high

    def choose(self, threshold: float) -> Choices:
        """Step by step, give each block the cheapest choice whose error is under the threshold."""
        depth = self._recorder.depth
        last_output = torch.full_like(self._full[0], math.nan)  # [branches, blocks, values]
        residual = torch.full_like(self._full[0], math.nan)
        # A residual costs a window in its full step, but only if a later window uses it.
        unpaid_residual_costs = torch.zeros(depth)
        rows = []
        cost = 0.0
        plain_cost = 0

        for step, is_guided in enumerate(self._is_guided):
            num_branches = 2 if is_guided else 1
            options = self._options(step, last_output, residual)
            row, last_output = self._pick_cheapest(options, self._full[step], threshold)
            rows.append(row)
            plain_cost += num_branches * depth

            new_residual = self._full[step] - self._windowed[step]
            for block, choice in enumerate(row):
                block_cost = options[choice].cost
                if choice == FULL:
                    residual[:, block] = new_residual[:, block]
                    unpaid_residual_costs[block] = self._recorder.window_cost * num_branches
                elif choice == SHARE:
                    residual[:, block] = new_residual[_POSITIVE, block]
                    unpaid_residual_costs[block] = self._recorder.window_cost
                elif choice in (WINDOW, BOTH):
                    block_cost += float(unpaid_residual_costs[block])
                    unpaid_residual_costs[block] = 0
                cost += block_cost
        return Choices(rows, 1 - cost / plain_cost)

    def _options(self, step: int, last_output: Tensor, residual: Tensor) -> dict[str, _Option]:
        """Return the choices that are open in a step, by their letters."""
        full = self._full[step]
        windowed = self._windowed[step] + residual
        is_guided = self._is_guided[step]
        num_branches = 2 if is_guided else 1
        others_cost = self._recorder.other_queries_cost
        window_cost = self._recorder.window_cost

        options = {
            FULL: _Option(full, num_branches),
            REUSE: _Option(last_output, num_branches * others_cost),
        }
        # A window is paid for twice: once in its own step, and once for the residual.
        if others_cost + 2 * window_cost < 1:
            options[WINDOW] = _Option(windowed, num_branches * (others_cost + window_cost))
        if is_guided and self._may_share:
            options[SHARE] = _Option(full[_POSITIVE].expand_as(full), 1 + others_cost)
            if WINDOW in options:
                shared_window = windowed[_POSITIVE].expand_as(full)
                options[BOTH] = _Option(shared_window, 2 * others_cost + window_cost)
        return options

    def _pick_cheapest(
        self, options: Mapping[str, _Option], full: Tensor, threshold: float
    ) -> tuple[str, Tensor]:
        """Return a letter for each block, and their outputs, `[branches, blocks, values]`."""
        letters = sorted(options, key=lambda letter: options[letter].cost)
        outputs = torch.stack([options[letter].output for letter in letters])
        errors = [self._error(letter, options[letter].output - full) for letter in letters]
        max_errors = threshold * full[_POSITIVE].norm(dim=-1)
        is_acceptable = torch.stack(errors) < max_errors  # [options, blocks]
        is_acceptable[letters.index(FULL)] = True

        first_acceptable = is_acceptable.int().argmax(0)
        row = "".join(letters[index] for index in first_acceptable.tolist())
        blocks = torch.arange(len(row))
        return row, outputs[first_acceptable, :, blocks].transpose(0, 1)

    def _error(self, choice: str, differences: Tensor) -> Tensor:
        """Return each block's error under guidance, from differences `[branches, blocks, values]`.

        Guidance amplifies what the branches' errors differ by. That counts in full for sharing,
        which takes guidance itself away. For a value that is carried forward, the root of cfg gave
        slightly better plans on trained miniatures.
        """
        weight = self._cfg if choice in (SHARE, BOTH) else math.sqrt(self._cfg)
        guided = torch.lerp(differences[_NEGATIVE], differences[_POSITIVE], weight)
        return torch.as_tensor(guided.norm(dim=-1))
