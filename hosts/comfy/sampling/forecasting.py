"""Lets a technique forecast a guider's predictions, where it needs no blocks and no ranks.

In a skipped step the guider still runs, on forecasts of what the model would have said for each conditioning. So
guidance that remembers, counts or switches sees every step, and so does a CFG++ sampler's hook.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import comfy.samplers
import torch
from torch import Tensor

from ....core.session.run import Run
from ..models import conditionings, patches

_JUMP = 0.1  # guidance has switched if it makes of the forecasts what differs by this share of the velocity


def _switches(cond: dict[str, Any], sigma: float) -> Iterator[bool]:
    yield cond.get("timestep_end", 0) <= sigma <= cond.get("timestep_start", math.inf)
    for control in conditionings.controls(cond):
        high, low = getattr(control, "timestep_range", None) or (math.inf, 0)
        yield low <= sigma <= high


def _regime(guider: Any, sigma: float, options: dict[str, Any]) -> Hashable:
    """Return what is known to make the prediction jump when it changes."""
    conds = [cond for group in guider.conds.values() for cond in group or ()]
    switches = tuple(is_on for cond in conds for is_on in _switches(cond, sigma))
    prompts = tuple(id(cond.get("cross_attn")) for cond in conds)
    inner = options.get("transformer_options", {})
    modes = tuple(
        item for item in (*options.items(), *inner.items()) if isinstance(item[1], str | bool)
    )
    return switches, prompts, modes, patches.signature(inner)


def _rescheduled(options: dict[str, Any], sigma: float, at: float) -> dict[str, Any]:
    """Some models and patches look a call's sigma up in the schedule, to learn its step."""
    inner = options.get("transformer_options", {})
    if (sigmas := inner.get("sample_sigmas")) is None:
        return options
    moved = sigmas.masked_fill(torch.isclose(sigmas, sigmas.new_tensor(sigma)), at)
    return options | {"transformer_options": inner | {"sample_sigmas": moved}}


def _is_latent(value: Any, like: Tensor) -> bool:
    return type(value) is Tensor and value.shape == like.shape


def _name(conditioning: Sequence[dict[str, Any]]) -> list[str]:
    return [str(cond.get("uuid")) for cond in conditioning]


class _NotALatent(Exception):
    """The guider has returned something else than a prediction of the latent."""

    def __init__(self, result: Any) -> None:
        self.result = result


class _Evaluations:
    """The guider's evaluations of its conditionings within one prediction, which are either recorded or replayed."""

    def __init__(
        self, x: Tensor, replayed: Sequence[object] = (), forecasts: Sequence[Tensor] = ()
    ) -> None:
        """`forecasts` are for the conditionings of the `replayed` kinds of evaluation, in their order."""
        self._x = x
        self._replayed = replayed
        self._forecasts = iter(forecasts)
        self._is_nested = False
        self.kinds: list[object] = []
        self.results: list[Tensor] = []
        self.can_be_replayed = True

    def evaluate(
        self, compute: Callable[[], Any], conds: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        if self._is_nested:
            return compute()
        names = {place: _name(group) for place, group in enumerate(conds) if group is not None}
        places = sorted(names, key=names.__getitem__)  # a wrapper may hand them over in any order
        self.kinds.append(
            (sorted(names.values()), patches.signature(options.get("transformer_options", {})))
        )
        if self.kinds == self._replayed[: len(self.kinds)]:
            forecasts = {place: next(self._forecasts).clone() for place in places}
            return [
                forecasts[place] if place in names else torch.zeros_like(self._x)
                for place in range(len(conds))
            ]
        self._is_nested = True
        try:
            results = compute()
        finally:
            self._is_nested = False
        self.can_be_replayed &= len(results) == len(conds) and all(
            _is_latent(result, self._x) for result in results
        )
        if self.can_be_replayed:  # guidance may go on to work in place
            self.results += [results[place].clone() for place in places]
        return results


class Forecasting:
    """For one attempt at a run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._evaluations: _Evaluations | None = None
        self._kinds: list[object] = []
        self._results = 0
        self._jumps = 0
        self._cfg = ""

    def evaluate(
        self, executor: Any, model: Any, conds: Any, x: Tensor, timestep: Tensor, options: Any
    ) -> Any:
        """Act as the CALC_COND_BATCH wrapper."""
        return self._evaluate(partial(executor, model, conds, x, timestep, options), conds, options)

    def evaluate_whole(self, args: dict[str, Any]) -> Any:
        """Act as the `sampler_calc_cond_batch_function`, which comes before the latent is cut into context windows."""
        conds, options = args["conds"], args["model_options"]
        compute = partial(
            comfy.samplers.calc_cond_batch,
            args["model"],
            conds,
            args["input"],
            args["sigma"],
            options,
        )
        return self._evaluate(compute, conds, options)

    def _evaluate(self, compute: Callable[[], Any], conds: Any, options: dict[str, Any]) -> Any:
        return (
            self._evaluations.evaluate(compute, conds, options) if self._evaluations else compute()
        )

    def predict(
        self,
        sigma: float,
        executor: Any,
        x: Tensor,
        timestep: Tensor,
        model_options: Any = None,
        seed: Any = None,
    ) -> Any:
        """Return the guider's prediction or a forecast of it. What can't be forecast passes through as it is."""
        try:
            return self._predict(sigma, executor, x, timestep, model_options or {}, seed)
        except _NotALatent as unknown:
            notice = "The guider's results are of a kind that can't be forecast, so every step was computed."
            for name in [
                name
                for name, optimization in self._run.optimizations.items()
                if optimization.predicts
            ]:
                self._run.drop(name, notice)
            return unknown.result

    def _predict(
        self,
        sigma: float,
        executor: Any,
        x: Tensor,
        timestep: Tensor,
        options: dict[str, Any],
        seed: Any,
    ) -> Any:
        as_asked = partial(executor, x, timestep, options, seed)
        is_computed = False

        def model(latent: Tensor, at: float) -> Tensor:
            nonlocal is_computed
            is_computed = True
            is_as_asked = latent is x and at == sigma
            moved = partial(
                executor,
                latent,
                torch.full_like(timestep, at),
                _rescheduled(options, sigma, at),
                seed,
            )
            evaluations = _Evaluations(latent)
            result = self._run.timed(
                partial(self._guide, as_asked if is_as_asked else moved, evaluations)
            )
            if not _is_latent(result, latent):
                raise _NotALatent(result if is_as_asked else as_asked())
            self._note(evaluations)
            return torch.stack([result, *evaluations.results] if self._kinds else [result])

        cfg = repr(getattr(executor.class_obj, "cfg", None))
        if cfg != self._cfg and not self._kinds:  # otherwise the replay shows how much that matters
            self._jumps += 1
        self._cfg = cfg
        regime = self._jumps, _regime(executor.class_obj, sigma, options)
        denoised, *unguided = self._run.predict(x, sigma, regime, model)
        if is_computed or not unguided:
            return denoised
        replay = _Evaluations(x, self._kinds, unguided)
        guided = self._guide(as_asked, replay)
        if not _is_latent(guided, x):
            raise _NotALatent(guided)
        if (
            replay.kinds == self._kinds
            and (guided - denoised).norm() <= _JUMP * (x - denoised).norm()
        ):
            return denoised  # the next computed call can correct only what the technique has given
        self._jumps += 1
        return guided

    def _note(self, evaluations: _Evaluations) -> None:
        """Keep the kinds of a computed call's evaluations, for the replays that follow."""
        kinds = evaluations.kinds if evaluations.can_be_replayed else []
        if (
            kinds != self._kinds and len(evaluations.results) == self._results
        ):  # the forecaster sees only their number
            self._jumps += 1
        self._kinds = kinds
        self._results = len(evaluations.results)

    def _guide(self, guider: Callable[[], Any], evaluations: _Evaluations) -> Any:
        self._evaluations = evaluations
        try:
            return guider()
        finally:
            self._evaluations = None
