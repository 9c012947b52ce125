"""Lets an optimization forecast a guider's predictions, which needs no block hooks and no ranks.

In a skipped step the guider still runs, on forecasts of what the model would have said for each
conditioning. That is called a *replay*. So guidance that remembers, counts or switches sees every
step, and so does a CFG++ sampler's hook.

A *regime* is a value that changes whenever the prediction may jump, so that no forecast spans the
jump.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import comfy.samplers
import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider
from torch import Tensor

from ....core.base.notices import Notice
from ....core.session.run import Run
from ..models import conditionings, patches

_GUIDANCE_JUMP = 0.1
"""Guidance has switched if a replay differs from the forecast by this share of the velocity."""

Conditionings = Sequence[Sequence[dict[str, Any]] | None]
"""What a guider hands to `calc_cond_batch`, such as `[positive, negative]`. None is left out."""


class _BatchSignature(NamedTuple):
    """What identifies one call of `calc_cond_batch` from step to step."""

    conditioning_ids: list[list[str]]
    options: Hashable


class _NotALatent(Exception):
    """The guider has returned something other than a prediction of the latent."""

    def __init__(self, result: Any) -> None:
        self.result = result


class _CondBatches:
    """The guider's calls of `calc_cond_batch` in one prediction, which are recorded or replayed."""

    def __init__(
        self,
        x: Tensor,
        expected: Sequence[_BatchSignature] = (),
        forecasts: Sequence[Tensor] = (),
    ) -> None:
        """Answer the `expected` calls with `forecasts`, one for each conditioning in their order.

        From the first call that is not the expected one, the model is called.
        """
        self._x = x
        self._expected = expected
        self._forecasts = iter(forecasts)
        self._is_computing = False
        self.signatures: list[_BatchSignature] = []
        self.results: list[Tensor] = []
        """The model's prediction for each conditioning of the calls that were computed."""
        self.can_be_replayed = True

    def evaluate(
        self, compute: Callable[[], Any], conds: Conditionings, options: dict[str, Any]
    ) -> Any:
        """Return a prediction for each conditioning: its forecast, or the result of `compute`."""
        if self._is_computing:  # a nested call, as for one context window
            return compute()
        ids = {
            index: [str(cond.get("uuid")) for cond in conditioning]
            for index, conditioning in enumerate(conds)
            if conditioning is not None
        }
        # A wrapper may hand the conditionings over in any order.
        indices = sorted(ids, key=lambda index: ids[index])
        options_signature = patches.signature(options.get("transformer_options", {}))
        self.signatures.append(_BatchSignature(sorted(ids.values()), options_signature))

        if self.signatures == self._expected[: len(self.signatures)]:
            forecasts = {index: next(self._forecasts).clone() for index in indices}
            return [
                forecasts[index] if index in forecasts else torch.zeros_like(self._x)
                for index in range(len(conds))
            ]

        self._is_computing = True
        try:
            results = compute()
        finally:
            self._is_computing = False
        if len(results) != len(conds) or not all(_is_latent(result, self._x) for result in results):
            self.can_be_replayed = False
        if self.can_be_replayed:  # They are cloned, since guidance may go on to work in place.
            self.results += [results[index].clone() for index in indices]
        return results


class Forecasting:
    """Connects the guider to the run's forecasts, for one attempt at a run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._active_batches: _CondBatches | None = None
        self._signatures: list[_BatchSignature] = []
        """Those of the latest computed prediction. Empty if it can't be replayed."""
        self._result_count = 0
        self._jump_count = 0
        """Part of the regime. It rises at each jump that the options don't show."""
        self._cfg_scale = ""

    def calc_cond_batch(
        self,
        executor: WrapperExecutor,
        model: BaseModel,
        conds: Conditionings,
        x: Tensor,
        timestep: Tensor,
        options: dict[str, Any],
    ) -> Any:
        """Act as the CALC_COND_BATCH wrapper."""
        return self._evaluate(partial(executor, model, conds, x, timestep, options), conds, options)

    def calc_cond_batch_before_windows(self, args: dict[str, Any]) -> Any:
        """Act as the `sampler_calc_cond_batch_function`.

        That is called before the latent is cut into context windows.
        """
        conds = args["conds"]
        options = args["model_options"]
        compute = partial(
            comfy.samplers.calc_cond_batch,
            args["model"],
            conds,
            args["input"],
            args["sigma"],
            options,
        )
        return self._evaluate(compute, conds, options)

    def predict(
        self,
        sigma: float,
        executor: WrapperExecutor,
        x: Tensor,
        timestep: Tensor,
        model_options: dict[str, Any] | None = None,
        seed: int | None = None,
    ) -> Any:
        """Return the guider's prediction, or a forecast of it.

        A result that can't be forecast passes through as it is, and ends the forecasting.
        """
        try:
            return self._predict(sigma, executor, x, timestep, model_options or {}, seed)
        except _NotALatent as error:
            notice = Notice(
                "guider_cannot_be_forecast",
                "The guider's results are of a kind that can't be forecast, "
                "so every step was computed.",
            )
            for name, optimization in list(self._run.optimizations.items()):
                if optimization.predicts:
                    self._run.drop(name, notice)
            return error.result

    def _predict(
        self,
        sigma: float,
        executor: WrapperExecutor,
        x: Tensor,
        timestep: Tensor,
        options: dict[str, Any],
        seed: int | None,
    ) -> Tensor:
        stock_call = partial(executor, x, timestep, options, seed)
        was_computed = False

        def compute(latent: Tensor, call_sigma: float) -> Tensor:
            """Return `[1 + conditionings, *latent.shape]`, with the guided prediction first.

            The optimization may ask at another latent and sigma than the sampler's.
            """
            nonlocal was_computed
            was_computed = True
            is_stock_call = latent is x and call_sigma == sigma
            if is_stock_call:
                call = stock_call
            else:
                moved_timestep = torch.full_like(timestep, call_sigma)
                moved_options = _with_moved_sigma(options, sigma, call_sigma)
                call = partial(executor, latent, moved_timestep, moved_options, seed)
            batches = _CondBatches(latent)
            guided = self._run.timed(partial(self._run_guider, call, batches))
            if not _is_latent(guided, latent):
                raise _NotALatent(guided if is_stock_call else stock_call())
            self._remember(batches)
            return torch.stack([guided, *batches.results] if self._signatures else [guided])

        guider = executor.class_obj
        self._note_cfg_scale(guider)
        regime = self._jump_count, _regime(guider, sigma, options)
        denoised: Tensor
        denoised, *unguided = self._run.predict(x, sigma, regime, compute)
        if was_computed or not unguided:
            return denoised
        return self._replay(stock_call, x, denoised, unguided)

    def _replay(
        self, stock_call: Callable[[], Any], x: Tensor, forecast: Tensor, unguided: list[Tensor]
    ) -> Tensor:
        """Run the guider on the `unguided` forecasts, and return what the sampler is to get.

        That is the guided `forecast` unless guidance has switched, because the next computed call
        can correct only what the optimization itself has given.
        """
        batches = _CondBatches(x, self._signatures, unguided)
        guided: Tensor = self._run_guider(stock_call, batches)
        if not _is_latent(guided, x):
            raise _NotALatent(guided)
        made_same_calls = batches.signatures == self._signatures
        if made_same_calls and (guided - forecast).norm() <= _GUIDANCE_JUMP * (x - forecast).norm():
            return forecast
        self._jump_count += 1
        return guided

    def _note_cfg_scale(self, guider: CFGGuider) -> None:
        """Count a new CFG scale as a jump, unless a replay will show how much it matters."""
        cfg_scale = repr(getattr(guider, "cfg", None))
        if cfg_scale != self._cfg_scale and not self._signatures:
            self._jump_count += 1
        self._cfg_scale = cfg_scale

    def _remember(self, batches: _CondBatches) -> None:
        """Keep the signatures of a computed prediction, for the replays that follow."""
        signatures = batches.signatures if batches.can_be_replayed else []
        # The forecaster notices other conditionings by itself only if their number changes.
        if signatures != self._signatures and len(batches.results) == self._result_count:
            self._jump_count += 1
        self._signatures = signatures
        self._result_count = len(batches.results)

    def _run_guider(self, call: Callable[[], Any], batches: _CondBatches) -> Any:
        """Make a call of the guider, whose calls of `calc_cond_batch` go to `batches`."""
        self._active_batches = batches
        try:
            return call()
        finally:
            self._active_batches = None

    def _evaluate(
        self, compute: Callable[[], Any], conds: Conditionings, options: dict[str, Any]
    ) -> Any:
        if self._active_batches is None:
            return compute()
        return self._active_batches.evaluate(compute, conds, options)


def _regime(guider: CFGGuider, sigma: float, options: dict[str, Any]) -> Hashable:
    """Return what is known to make the prediction jump when it changes."""
    conds = [cond for conditioning in guider.conds.values() for cond in conditioning or ()]
    switches = tuple(is_active for cond in conds for is_active in _active_at(cond, sigma))
    prompts = tuple(id(cond.get("cross_attn")) for cond in conds)
    transformer_options = options.get("transformer_options", {})
    modes = tuple(
        (key, value)
        for key, value in (*options.items(), *transformer_options.items())
        if isinstance(value, str | bool)
    )
    return switches, prompts, modes, patches.signature(transformer_options)


def _active_at(cond: dict[str, Any], sigma: float) -> Iterator[bool]:
    """Yield whether a conditioning applies at this sigma, and then each of its ControlNets."""
    yield cond.get("timestep_end", 0) <= sigma <= cond.get("timestep_start", math.inf)
    for control in conditionings.controlnets_of(cond):
        high, low = getattr(control, "timestep_range", None) or (math.inf, 0)
        yield low <= sigma <= high


def _with_moved_sigma(options: dict[str, Any], sigma: float, new_sigma: float) -> dict[str, Any]:
    """Return options whose schedule has `new_sigma` in the place of `sigma`.

    Some models and patches look a call's sigma up in the schedule, to learn its step.
    """
    transformer_options = options.get("transformer_options", {})
    sigmas = transformer_options.get("sample_sigmas")
    if sigmas is None:
        return options
    moved = sigmas.masked_fill(torch.isclose(sigmas, sigmas.new_tensor(sigma)), new_sigma)
    return options | {"transformer_options": transformer_options | {"sample_sigmas": moved}}


def _is_latent(value: object, like: Tensor) -> bool:
    return type(value) is Tensor and value.shape == like.shape
