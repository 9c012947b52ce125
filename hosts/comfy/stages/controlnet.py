"""A ControlNet whose model is on ranks.

ComfyUI's own code still prepares the hint and minds start and end. In place of residuals it gets a recipe for them,
which travels on with the model call.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from comfy import controlnet, model_management
from torch import Tensor

from ....core.base.errors import CannotSend
from ....core.base.torch_private import tree_leaves, tree_map_only
from ....core.comm.layout import ParallelConfig
from ....core.comm.mesh import ModelGroup
from ....core.patches.rng import RngState, results_with_noise, with_rng
from ....core.policy.layouts import for_controlnet
from ....core.workers.worker import Worker, members
from ..models import conditionings
from ..models.spec_lookup import spec_of
from ..models.specs import CONTROLNETS
from ..ranks import pool
from ..ranks.model_proxy import Invocation
from ..ranks.pool import POOL, poll
from ..ranks.send_model import Resident, finish, hand_over, load
from ..report import Reporter
from . import controlnet_jobs

_KINDS = "ControlNet", "QwenFunControlNet", "ControlNetSD35"
_MERGING = "strength", "strength_type", "global_average_pooling"


def on_ranks(control: Any, config: ParallelConfig, reporter: Reporter) -> Any:
    kind = type(control).__bases__[-1] if isinstance(control, _Parallel) else type(control)
    if kind not in [getattr(controlnet, name, None) for name in _KINDS] or "get_control" in vars(
        control
    ):
        reporter.stayed(f"Blockstride can't move this kind ({kind.__name__}) to ranks.")
        return control
    pool.start_early(config)
    copy = control.copy().set_previous_controlnet(control.previous_controlnet)
    copy.__class__, copy.config, copy.reporter = _parallel(kind), config, reporter
    return copy


@contextmanager
def placed_with(
    conds: Mapping[str, Any], workers: Sequence[Worker], key: int
) -> Iterator[list["_Parallel"]]:
    """Has the Parallel ControlNets of a run join the ranks of its model."""
    every = (
        control
        for group in conds.values()
        for cond in group
        for control in conditionings.controls(cond)
    )
    found = [control for control in every if isinstance(control, _Parallel)]
    try:
        for control in found:
            control.beside = workers, key
        yield found
    finally:
        for control in found:
            control.beside = None


def for_ranks(call: Invocation) -> Invocation:
    def sent(value: Any) -> Any:
        return value.for_ranks() if isinstance(value, _Residuals) else value

    return Invocation(
        call.method,
        tuple(map(sent, call.args)),
        {name: sent(one) for name, one in call.kwargs.items()},
    )


@dataclass(frozen=True)
class _Recorder:
    """Stands in for the control model while ComfyUI prepares its call."""

    dtype: Any

    def __call__(self, **kwargs: Any) -> dict[str, Any]:
        return kwargs


class _Residuals(Mapping[str, Any]):
    """Brought to the host only if something here reads them."""

    def __init__(self, control: "_Parallel", kwargs: dict[str, Any], previous: Any) -> None:
        self.control, self.kwargs, self.previous = control, kwargs, previous
        self.merge = {name: getattr(control, name) for name in _MERGING}
        self._here: dict[str, Any] | None = None

    def for_ranks(self) -> Any:
        if self._here is not None:
            return self._here
        control, previous, kwargs = self.control, self.previous, dict(self.kwargs)
        if isinstance(previous, _Residuals):
            previous = previous.for_ranks() if previous.control.beside else dict(previous)
        base = (
            control.beside[1]
            if kwargs.pop("base_model", None) is not None and control.beside
            else None
        )
        return controlnet_jobs.Recipe(
            Resident.of(control.control_model_wrapped).key, base, kwargs, self.merge, previous
        )

    def _read(self) -> dict[str, Any]:
        if self._here is None:
            self._here = self.control.fetch(self)
        return self._here

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())


@cache
def _parallel(kind: type) -> type:
    return type(f"Parallel{kind.__name__}", (_Parallel, kind), {})


class _Parallel(controlnet.ControlNet):  # type: ignore[misc]
    control_model: Any
    config: ParallelConfig
    reporter: Reporter
    beside: tuple[Sequence[Worker], int] | None = None
    """The ranks and the key of the model, while that is on ranks."""
    workers: Sequence[Worker] = ()
    _running = False

    def copy(self) -> Any:
        copy = super().copy()
        copy.__class__, copy.config, copy.reporter = type(self), self.config, self.reporter
        return copy

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> Any:
        clone = super().deepclone_multigpu(*args, **kwargs)
        clone.__class__ = type(self).__bases__[-1]
        return clone

    def get_models(self) -> Any:
        """A run begins with this call."""
        self._notices: list[str] = []
        self.workers, self._calls, self._returned, self._loaded, self._running = (
            (),
            0,
            0,
            bool(self.beside),
            True,
        )
        try:
            self.workers = self._place()
        except CannotSend as error:
            if (
                self.beside and self.beside[0][0] not in POOL.workers
            ):  # it took the model's ranks with it
                raise
            self._notices.append(f"The ControlNet ran in ComfyUI's own process, because {error}.")
        if not self.workers:
            return super().get_models()
        patcher = self.control_model_wrapped
        return controlnet.ControlBase.get_models(self) + Resident.of(patcher).proxies(
            patcher, self.workers
        )

    def _place(self) -> Sequence[Worker]:
        patcher, (spec, why_no_spec) = (
            self.control_model_wrapped,
            spec_of(self.control_model, CONTROLNETS),
        )
        if self.beside:
            workers = self.beside[0]
            hand_over(patcher, [worker.device for worker in workers])
            self._notices += [f"{why_no_spec}, so its tokens were not split."] * (spec is None)
        else:
            layout, self._notices = pool.fit(self.config)
            if len(layout.devices) < 2:
                return ()
            if getattr(self, "multigpu_clones", None):
                raise CannotSend("ComfyUI's MultiGPU CFG Split has it")
            if spec is None:
                raise CannotSend(f"the model is not on ranks, and {why_no_spec}")
            if type(self).__name__.endswith("QwenFunControlNet"):
                raise CannotSend("it borrows layers from the model, which is not on ranks")
            hand_over(patcher, layout.devices)
            workers = POOL.start(layout.devices, poll)
            POOL.join(workers, [workers], poll)
        Resident.of(patcher).send(patcher, workers)
        return workers

    def pre_run(self, model: Any, *args: Any) -> None:
        super().pre_run(model, *args)
        self._memory_for = model.memory_required
        if self.workers and isinstance(
            self, controlnet.ControlNetSD35
        ):  # it has just copied the model's embedder
            path = "orig_y_embedder" if self.control_model.double_y_emb else "x_embedder"
            weights = dict(self.control_model.get_submodule(path).state_dict())
            job = controlnet_jobs.borrow, Resident.of(self.control_model_wrapped).key, path, weights
            POOL.call(dict.fromkeys(self.workers, job), poll)

    def get_control(self, *args: Any) -> Any:
        if not self.workers:
            return super().get_control(*args)
        model, self.control_model = self.control_model, _Recorder(self.control_model.dtype)
        try:
            return super().get_control(*args)
        finally:
            self.control_model = model

    def control_merge(self, control: Any, previous: Any, output_dtype: Any) -> Any:
        if not self.workers:
            return super().control_merge(control, previous, output_dtype)
        self._calls += 1
        return _Residuals(self, control, previous)

    def fetch(self, wanted: _Residuals) -> Any:
        x, workers, patcher = wanted.kwargs["x"], self.workers, self.control_model_wrapped
        model_group = ModelGroup(
            for_controlnet([worker.device for worker in workers]), members(workers)
        )
        try:
            rng = RngState(x.device)
            job = (
                with_rng,
                rng.read(),
                controlnet_jobs.for_the_host,
                wanted.for_ranks(),
                model_group,
            )
            if not self._loaded:
                load([Resident.of(patcher)], workers, *[self._memory_for(x.shape)] * 2)
                self._loaded = True
            found = results_with_noise(POOL.call(dict.fromkeys(workers, job), poll, x.device), rng)[
                0
            ]
        except CannotSend as error:
            if self.beside:
                raise
            self.workers = ()
            self._notices.append(f"The ControlNet ran in ComfyUI's own process, because {error}.")
            model_management.load_models_gpu(
                [*model_management.loaded_models(only_currently_used=True), patcher]
            )
            return self.control_merge(self.control_model(**wanted.kwargs), wanted.previous, None)
        tensors = {id(leaf): leaf for leaf in tree_leaves(found) if leaf is not None}
        self._returned += sum(tensor.nbytes for tensor in tensors.values())
        moved = {key: tensor.to(x.device) for key, tensor in tensors.items()}
        return tree_map_only(Tensor, lambda tensor: moved[id(tensor)], found)

    def cleanup(self) -> None:
        """A run ends with this call, which may come twice."""
        if self._running:
            devices, notices, self._running = (
                [worker.device for worker in self.workers],
                self._notices,
                False,
            )
            if self._returned:
                why = (
                    "another node reads them"
                    if self.beside
                    else "the model is not on ranks. Add Parallel Config"
                )
                notices.append(f"The residuals came back to ComfyUI's process, because {why}.")
            if self.workers and not self.beside:
                finish(self.control_model_wrapped, self.workers)
            line = f"{self._calls} calls on {', '.join(devices)}" if devices else "one process"
            figures = {"devices": devices, "calls": self._calls, "returned_bytes": self._returned}
            self.reporter.say(line, notices, figures)
        self.workers, self._memory_for = (), None
        super().cleanup()
