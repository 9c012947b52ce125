"""A ControlNet whose model is on ranks.

ComfyUI's own code still prepares the hint, and minds the start and end. In place of residuals it
gets a recipe for them, which travels on with the model call.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from comfy import controlnet, model_management
from torch import Tensor

from ....core.base.errors import CannotSend
from ....core.base.notices import Notice
from ....core.base.torch_private import tree_leaves, tree_map_only
from ....core.base.wording import counted
from ....core.comm.mesh import ModelGroup
from ....core.comm.parallel_config import ParallelConfig
from ....core.patches.rng import RngState, results_with_noise, with_rng
from ....core.policy.layouts import controlnet_layout
from ....core.workers.worker import Worker, members
from ..models import conditionings
from ..models.spec_lookup import spec_of
from ..models.specs import CONTROLNETS
from ..ranks import pool
from ..ranks.model_lifecycle import finish_on_ranks, hand_over, load_on_ranks
from ..ranks.model_proxy import Invocation
from ..ranks.pool import POOL, poll
from ..ranks.send_model import Resident
from ..report import OWN_PROCESS, Reporter
from . import controlnet_jobs

_SUPPORTED_CLASSES = ("ControlNet", "QwenFunControlNet", "ControlNetSD35")
_MERGE_ATTRIBUTES = ("strength", "strength_type", "global_average_pooling")
"""What ComfyUI's `control_merge` reads from a ControlNet."""


def on_ranks(control: Any, config: ParallelConfig, reporter: Reporter) -> Any:
    """Return a copy of a ControlNet that runs on ranks, or the ControlNet itself if it can't."""
    stock_class = _stock_class(control)
    supported = [getattr(controlnet, name, None) for name in _SUPPORTED_CLASSES]
    if stock_class not in supported or "get_control" in vars(control):
        text = f"Blockstride can't move this kind ({stock_class.__name__}) to ranks."
        reporter.stayed(Notice("controlnet_kind_unsupported", text))
        return control
    pool.start_early(config)
    parallel_control = control.copy().set_previous_controlnet(control.previous_controlnet)
    parallel_control.__class__ = _parallel_class(stock_class)
    parallel_control.config = config
    parallel_control.reporter = reporter
    return parallel_control


@contextmanager
def joining_model_ranks(
    conds: Mapping[str, Any], workers: Sequence[Worker], key: int
) -> Iterator[list["ParallelControl"]]:
    """Have a run's parallel ControlNets use the ranks that hold its model under `key`."""
    controls = []
    for group in conds.values():
        for cond in group:
            for control in conditionings.controlnets_of(cond):
                if isinstance(control, ParallelControl):
                    controls.append(control)
    try:
        for control in controls:
            control.model_ranks = _ModelRanks(workers, key)
        yield controls
    finally:
        for control in controls:
            control.model_ranks = None


def with_recipes(call: Invocation) -> Invocation:
    """Return a model call with its ControlNet residuals in the form that goes to ranks."""

    def sendable(value: Any) -> Any:
        return value.sendable() if isinstance(value, _LazyResiduals) else value

    args = tuple(sendable(value) for value in call.args)
    kwargs = {name: sendable(value) for name, value in call.kwargs.items()}
    return Invocation(call.method, args, kwargs)


class _ModelRanks(NamedTuple):
    """The ranks that hold the diffusion model, and its key there."""

    workers: Sequence[Worker]
    key: int


@dataclass(frozen=True)
class _CallRecorder:
    """Stands in for the control model while ComfyUI prepares its call. It returns the kwargs."""

    dtype: torch.dtype

    def __call__(self, **kwargs: Any) -> dict[str, Any]:
        return kwargs


class _LazyResiduals(Mapping[str, Any]):
    """The residuals of one call, which come to the host only if something here reads them."""

    def __init__(self, control: "ParallelControl", kwargs: dict[str, Any], previous: Any) -> None:
        self.control = control
        self.kwargs = kwargs
        """The arguments for the control model."""
        self.previous = previous
        """The residuals of the ControlNet before this one in a chain, if there is one."""
        self._merge_attributes = {name: getattr(control, name) for name in _MERGE_ATTRIBUTES}
        self._fetched: dict[str, Any] | None = None

    def sendable(self) -> controlnet_jobs.Recipe | dict[str, Any]:
        """Return the residuals if they have been fetched, and otherwise the recipe for them."""
        if self._fetched is not None:
            return self._fetched
        previous = self.previous
        if isinstance(previous, _LazyResiduals):
            # A ControlNet on ranks of its own can hand its residuals on only through the host.
            previous = previous.sendable() if previous.control.model_ranks else dict(previous)

        kwargs = dict(self.kwargs)
        borrows_from_model = kwargs.pop("base_model", None) is not None
        model_ranks = self.control.model_ranks
        base_key = model_ranks.key if borrows_from_model and model_ranks else None
        key = Resident.of(self.control.control_model_wrapped).key
        return controlnet_jobs.Recipe(key, base_key, kwargs, self._merge_attributes, previous)

    def _fetch_once(self) -> dict[str, Any]:
        if self._fetched is None:
            self._fetched = self.control.fetch_residuals(self)
        return self._fetched

    def __getitem__(self, name: str) -> Any:
        return self._fetch_once()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch_once())

    def __len__(self) -> int:
        return len(self._fetch_once())


@cache
def _parallel_class(stock_class: type) -> type:
    return type(f"Parallel{stock_class.__name__}", (ParallelControl, stock_class), {})


def _stock_class(control: Any) -> type:
    """Return the class that a ControlNet has, or had before `on_ranks`."""
    control_class = type(control)
    return control_class.__bases__[-1] if isinstance(control, ParallelControl) else control_class


class ParallelControl(controlnet.ControlNet):  # type: ignore[misc]
    """What `_parallel_class` mixes into one of ComfyUI's ControlNet classes."""

    control_model: Any
    config: ParallelConfig
    reporter: Reporter
    model_ranks: _ModelRanks | None = None
    """It is set while the diffusion model is on ranks."""
    workers: Sequence[Worker] = ()
    """The ranks that hold the control model. Without any, ComfyUI's own code runs."""
    _is_running = False

    def copy(self) -> Any:
        duplicate = super().copy()
        duplicate.__class__ = type(self)
        duplicate.config = self.config
        duplicate.reporter = self.reporter
        return duplicate

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> Any:
        """Return an ordinary ControlNet for ComfyUI's MultiGPU CFG Split."""
        clone = super().deepclone_multigpu(*args, **kwargs)
        clone.__class__ = _stock_class(self)
        return clone

    def get_models(self) -> Any:
        """Begin a run: send the control model, and return the patchers that ComfyUI is to load."""
        self.workers = ()
        self._notices: list[Notice] = []
        self._call_count = 0
        self._returned_bytes = 0
        self._is_loaded = bool(self.model_ranks)  # the model's run loads it with the model
        self._is_running = True
        try:
            self.workers = self._send_to_ranks()
        except CannotSend as error:
            if self.model_ranks and self.model_ranks.workers[0] not in POOL.workers:
                raise  # the failure took the model's ranks with it
            self._note_fallback(error)
        if not self.workers:
            return super().get_models()
        patcher = self.control_model_wrapped
        other_models = controlnet.ControlBase.get_models(self)
        return other_models + Resident.of(patcher).proxies(patcher, self.workers)

    def _note_fallback(self, error: CannotSend) -> None:
        text = f"The ControlNet ran in {OWN_PROCESS}, because {error}."
        self._notices.append(Notice("controlnet_cannot_be_sent", text))

    def _send_to_ranks(self) -> Sequence[Worker]:
        """Return the ranks that now hold the control model, or none if there is only one device."""
        patcher = self.control_model_wrapped
        spec, why_no_spec = spec_of(self.control_model, CONTROLNETS)
        if self.model_ranks:
            workers = self.model_ranks.workers
            hand_over(patcher, [worker.device for worker in workers])
            if spec is None:
                text = f"{why_no_spec}, so its tokens were not split."
                self._notices.append(Notice("controlnet_without_spec", text))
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
        self._estimate_memory = model.memory_required
        if self.workers and isinstance(self, controlnet.ControlNetSD35):
            self._send_borrowed_embedder()

    def _send_borrowed_embedder(self) -> None:
        """Give the ranks the embedder that SD3.5's `pre_run` has just copied from the model."""
        path = "orig_y_embedder" if self.control_model.double_y_emb else "x_embedder"
        weights = dict(self.control_model.get_submodule(path).state_dict())
        key = Resident.of(self.control_model_wrapped).key
        job = (controlnet_jobs.load_submodule, key, path, weights)
        POOL.call(dict.fromkeys(self.workers, job), poll)

    def get_control(self, *args: Any) -> Any:
        if not self.workers:
            return super().get_control(*args)
        control_model = self.control_model
        self.control_model = _CallRecorder(control_model.dtype)
        try:
            return super().get_control(*args)
        finally:
            self.control_model = control_model

    def control_merge(self, control: Any, previous: Any, output_dtype: Any) -> Any:
        """Return the residuals. On ranks, `control` is the arguments from `_CallRecorder`."""
        if not self.workers:
            return super().control_merge(control, previous, output_dtype)
        self._call_count += 1
        return _LazyResiduals(self, control, previous)

    def fetch_residuals(self, lazy: _LazyResiduals) -> Any:
        """Compute residuals on the ranks, and return them on the latent's device."""
        try:
            residuals = self._compute_on_ranks(lazy)
        except CannotSend as error:
            if self.model_ranks:
                raise
            self.workers = ()
            self._note_fallback(error)
            return self._compute_here(lazy)

        # A tensor that serves several blocks is counted and moved only once.
        tensors = {id(leaf): leaf for leaf in tree_leaves(residuals) if leaf is not None}
        self._returned_bytes += sum(tensor.nbytes for tensor in tensors.values())
        device = lazy.kwargs["x"].device
        on_device = {tensor_id: tensor.to(device) for tensor_id, tensor in tensors.items()}
        return tree_map_only(Tensor, lambda tensor: on_device[id(tensor)], residuals)

    def _compute_on_ranks(self, lazy: _LazyResiduals) -> Any:
        latent = lazy.kwargs["x"]
        workers = self.workers
        layout = controlnet_layout([worker.device for worker in workers])
        model_group = ModelGroup(layout, members(workers))
        rng = RngState(latent.device)
        rng_state = rng.read()
        recipe = lazy.sendable()
        job = (with_rng, rng_state, controlnet_jobs.residuals_for_host, recipe, model_group)
        if not self._is_loaded:
            memory = self._estimate_memory(latent.shape)
            load_on_ranks([Resident.of(self.control_model_wrapped)], workers, memory, memory)
            self._is_loaded = True
        answers = POOL.call(dict.fromkeys(workers, job), poll, latent.device)
        return results_with_noise(answers, rng)[0]

    def _compute_here(self, lazy: _LazyResiduals) -> Any:
        models_in_use = model_management.loaded_models(only_currently_used=True)
        model_management.load_models_gpu([*models_in_use, self.control_model_wrapped])
        return self.control_merge(self.control_model(**lazy.kwargs), lazy.previous, None)

    def cleanup(self) -> None:
        """End a run. ComfyUI may call this twice."""
        if self._is_running:
            self._is_running = False
            if self.workers and not self.model_ranks:
                finish_on_ranks(self.control_model_wrapped, self.workers)
            self._report_run()
        self.workers = ()
        self._estimate_memory = None
        super().cleanup()

    def _report_run(self) -> None:
        if self._returned_bytes:
            if self.model_ranks:
                code = "residuals_read_by_node"
                reason = "another node reads them"
            else:
                code = "residuals_need_model_on_ranks"
                reason = "the model is not on ranks. Add Parallel Config"
            text = f"The residuals came back to ComfyUI's process, because {reason}."
            self._notices.append(Notice(code, text))

        devices = [worker.device for worker in self.workers]
        calls = self._call_count
        summary = f"{counted(calls, 'call')} on {', '.join(devices)}" if devices else "one process"
        figures = {"devices": devices, "calls": calls, "returned_bytes": self._returned_bytes}
        self.reporter.say(summary, self._notices, figures)
