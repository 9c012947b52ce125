"""Has ComfyUI sample with a stand-in while the model is on ranks, and passes its calls to the run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from comfy import sampler_helpers
from comfy.model_management import cuda_device_context, loaded_models
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....core.base.errors import CannotSend
from ....core.base.torch_private import tree_leaves
from ....core.comm.layout import SEQUENCE
from ....core.runtime.host import HostCall
from ....core.session.run import Run
from ....core.workers.cfg_threads import CfgThreads
from ..models import own_caches, patches
from ..models.weights import reserving
from ..ranks.model_jobs import Hooks
from ..ranks.model_proxy import Invocation, ModelProxy, layers_on_ranks
from ..ranks.send_model import Resident, finish, load
from ..stages.controlnet import for_ranks, placed_with
from .host import ComfyHost

LABEL = "blockstride_label"
"""Under this key, a call's label travels in its `transformer_options` to the stand-in."""


def _is_like(clone: ModelPatcher, patcher: ModelPatcher) -> bool:
    """A wrapper may hand on a clone."""
    objects = [list(map(id, one.object_patches.values())) for one in (clone, patcher)]
    return bool(clone.patches_uuid == patcher.patches_uuid and objects[0] == objects[1])


class OnRanks:
    """Raises `CannotSend`, at the start or in any model call, on meeting something that would not reach the ranks."""

    def __init__(self, run: Run, host: ComfyHost) -> None:
        self._run, self._host, self._patcher, self._placement = (
            run,
            host,
            host.patcher,
            run.placement,
        )
        self._undo = ExitStack()
        with ExitStack() as stack:
            host.hand_over(stack, run.placement.layout.devices)
            stack.enter_context(own_caches.not_on_the_host(host.patcher))
            self._patched = stack.pop_all()
        self._lanes = CfgThreads(run.placement.layout.cfg, self._round)
        self.proxy = ModelProxy.of(host.patcher, self._remote)
        if run.placement.dtype:
            self.proxy.object_patches["manual_cast_dtype"] = run.placement.dtype

    def prepare(
        self,
        executor: Any,
        patcher: ModelPatcher,
        shape: Any,
        conds: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The PREPARE_SAMPLING wrapper. ComfyUI makes room on its own card, and each rank on its own."""
        if patcher.model is not self._patcher.model or not _is_like(patcher, self._patcher):
            return executor(patcher, shape, conds, *args, **kwargs)
        self.proxy.model.memory_usage_factor = patcher.model.memory_usage_factor
        if any(other and other.model is patcher.model for other in loaded_models()):
            raise CannotSend("the guider also runs a second copy of it")
        workers, key, placement = (
            self._run.begin().workers,
            Resident.of(patcher).key,
            self._placement,
        )
        self._undo.callback(finish, patcher, workers)
        controls, layout = (
            self._undo.enter_context(placed_with(conds, workers, key)),
            placement.layout,
        )
        needed = [self._patcher, *(model for model, dtype in self._host.held.items() if not dtype)]
        for (
            name,
            some,
        ) in self.proxy.additional_models.items():  # those that patches hold are on the ranks
            self.proxy.additional_models[name] = [
                one for one in some if not any(map(one.is_clone, needed))
            ]
        assert self._host.state_sync
        known, real = self._host.state_sync.known, patcher.model
        known[id(self.proxy.model)] = known[id(real)]
        known[id(self.proxy.model.diffusion_model)] = known[id(real.diffusion_model)]
        proxies = [
            proxy for model in needed for proxy in Resident.of(model).proxies(model, workers)
        ]
        self.proxy.set_additional_models("blockstride", proxies)
        stores = sum(
            requirements.memory for requirements in self._run.all_requirements
        ) / layout.size(*SEQUENCE)
        with reserving(self.proxy.model, stores):
            prepared = executor(self.proxy, shape, conds, *args, **kwargs)
        self.proxy.pre_run()
        memory, least = (
            (size * placement.activation_share + stores) / layout.data + placement.reserve
            for size in sampler_helpers.estimate_memory(self.proxy, shape, conds)
        )
        needed += [control.control_model_wrapped for control in controls if control.workers]
        residents = [Resident.of(model) for model in dict.fromkeys(needed)]
        free = load(residents, workers, memory if layout.cfg == 1 else least, least)
        self.proxy.free_on_ranks = (free - placement.reserve) * layout.data
        self._host.weight_bytes = [worker.usage[key] for worker in workers]
        self._undo.enter_context(layers_on_ranks(patcher, self._remote))
        return prepared

    def together(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Runs tasks that call the model, as many at once as there are lanes."""
        inference, grad, width = (
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            self._placement.layout.cfg,
        )
        device = self._patcher.load_device

        def as_here(task: Callable[[], Any]) -> Callable[[], Any]:
            def in_lane() -> Any:  # these modes belong to a thread
                with (
                    torch.inference_mode(inference),
                    torch.set_grad_enabled(grad),
                    cuda_device_context(device),
                ):
                    return task()

            return in_lane

        waves = [
            [as_here(task) for task in tasks[at : at + width]] for at in range(0, len(tasks), width)
        ]
        return [result for wave in waves for result in self._lanes.run(wave)]

    def close(self) -> None:
        self._lanes.close()
        self.proxy.retire()
        self._run.end()
        self._undo.close()
        self._patched.close()
        del (
            self._lanes
        )  # it refers back to this, and the model must not wait for the garbage collector

    def _remote(self, call: Invocation) -> Any:
        call, hooks = for_ranks(call), Hooks.of(self._patcher, self.proxy.current_hooks)
        workload = self._host.workload
        if call.method in ("forward", "_forward") and "transformer_options" in call.kwargs:
            options = patches.for_ranks(given := call.kwargs["transformer_options"])
            if call.method == "forward" and (
                inner := given.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)
            ):
                options = {
                    **given,
                    "wrappers": {WrappersMP.DIFFUSION_MODEL: inner},
                    "callbacks": {},
                }
            label, call = (
                options.pop(LABEL, None),
                replace(call, kwargs=call.kwargs | {"transformer_options": options}),
            )
            latent = next(
                leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor)
            )
            samples = len(latent) // patches.branches_in(options)
            constraints, state = (
                patches.constraints(workload.model, options, workload.author),
                patches.state_in(options),
            )
            arguments = {str(at): one for at, one in enumerate(call.args)} | call.kwargs
            return self._lanes.ask(
                HostCall(
                    (call, hooks), label, constraints, samples, arguments=arguments, patches=state
                )
            )
        stages = (
            tuple(f"{stage.blocks}." for stage in workload.spec.stages) if workload.spec else ()
        )
        if self._placement.shares[0] and call.method.startswith((*stages, "forward", "_forward")):
            raise CannotSend(f"another node calls its {call.method}, which no rank has whole")
        return self._run.begin().on_first_rank(HostCall((call, hooks), None))

    def _round(self, calls: Mapping[int, HostCall]) -> dict[int, Any]:
        in_lanes = [
            call._replace(cfg_group=(cfg_group, self._placement.layout.cfg))
            for cfg_group, call in calls.items()
        ]
        return dict(zip(calls, self._run.call(in_lanes), strict=True))
