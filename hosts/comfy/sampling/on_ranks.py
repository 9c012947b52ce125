"""Has ComfyUI sample with a proxy while the model is on ranks, and passes its calls to the run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy import sampler_helpers
from comfy.model_management import cuda_device_context, loaded_models
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ....core.base.errors import CannotSend
from ....core.base.torch_private import tree_leaves
from ....core.comm.layout import SEQUENCE
from ....core.runtime.host import HostCall
from ....core.session.run import Run
from ....core.workers.cfg_threads import CfgThreads
from ..compat import INNER_FORWARD
from ..models import kv_stores, patches
from ..models.weights import reserving_memory
from ..ranks.model_jobs import Hooks
from ..ranks.model_lifecycle import finish_on_ranks, load_on_ranks
from ..ranks.model_proxy import Invocation, ModelProxy, layers_on_ranks
from ..ranks.send_model import Resident
from ..stages.controlnet import joining_model_ranks, with_recipes
from .host import ComfyHost

LABEL_KEY = "blockstride_label"
"""Under this key, a call's label travels to the proxy in its `transformer_options`."""
_FORWARD_METHODS = "forward", INNER_FORWARD


class OnRanks:
    """One attempt at a run whose model is on ranks.

    It raises `CannotSend`, at the start or in any model call, on meeting something that would not
    reach the ranks.
    """

    def __init__(self, run: Run, host: ComfyHost) -> None:
        self._run = run
        self._host = host
        self._patcher = host.patcher
        self._placement = run.placement
        self._undo_loading = ExitStack()
        with ExitStack() as stack:
            host.prepare_for_sending(stack, run.placement.layout.devices)
            stack.enter_context(kv_stores.without_store_on_host(host.patcher))
            self._undo_patching = stack.pop_all()
        self._cfg_threads = CfgThreads(run.placement.layout.cfg, self._call_cfg_groups)
        self.proxy = ModelProxy.of(host.patcher, self._call_on_ranks)
        if run.placement.dtype:
            self.proxy.object_patches["manual_cast_dtype"] = run.placement.dtype

    def prepare_sampling(
        self,
        executor: WrapperExecutor,
        patcher: ModelPatcher,
        shape: Sequence[int],
        conds: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Act as the PREPARE_SAMPLING wrapper.

        ComfyUI loads the proxy and frees memory on its own card, and each rank on its own.
        """
        if not _is_same_model(patcher, self._patcher):
            return executor(patcher, shape, conds, *args, **kwargs)
        self.proxy.model.memory_usage_factor = patcher.model.memory_usage_factor
        if any(loaded and loaded.model is patcher.model for loaded in loaded_models()):
            raise CannotSend("the guider also runs a second copy of it")

        workers = self._run.begin().workers
        model_key = Resident.of(patcher).key
        self._undo_loading.callback(finish_on_ranks, patcher, workers)
        controls = self._undo_loading.enter_context(joining_model_ranks(conds, workers, model_key))
        # A VAE, which alone has a dtype here, is not loaded ahead of its use.
        patch_models = [model for model, dtype in self._host.patch_models.items() if not dtype]
        models = [self._patcher, *patch_models]
        self._represent_in_proxy(models, workers)

        stored_bytes = sum(requirements.memory for requirements in self._run.all_requirements)
        stored_bytes_per_rank = stored_bytes / self._placement.layout.size(*SEQUENCE)
        with reserving_memory(self.proxy.model, stored_bytes_per_rank):
            prepared = executor(self.proxy, shape, conds, *args, **kwargs)
        self.proxy.pre_run()

        models += [control.control_model_wrapped for control in controls if control.workers]
        self._load_on_ranks(models, workers, shape, conds, stored_bytes_per_rank)
        self._host.weight_bytes = [worker.usage[model_key] for worker in workers]
        self._undo_loading.enter_context(layers_on_ranks(patcher, self._call_on_ranks))
        return prepared

    def run_side_by_side(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Run tasks that call the model, as many at once as there are CFG groups."""
        is_inference = torch.is_inference_mode_enabled()
        has_grad = torch.is_grad_enabled()
        device = self._patcher.load_device

        def run_in_thread(task: Callable[[], Any]) -> Any:
            with (  # each thread has its own of these modes
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(has_grad),
                cuda_device_context(device),
            ):
                return task()

        group_count = self._placement.layout.cfg
        results = []
        for start in range(0, len(tasks), group_count):
            wave = [partial(run_in_thread, task) for task in tasks[start : start + group_count]]
            results += self._cfg_threads.run(wave)
        return results

    def close(self) -> None:
        self._cfg_threads.close()
        self.proxy.retire()
        self._run.end()
        self._undo_loading.close()
        self._undo_patching.close()
        # It refers back to this object, and the model must not wait for the garbage collector.
        del self._cfg_threads

    def _represent_in_proxy(self, models: Sequence[ModelPatcher], workers: Sequence[Any]) -> None:
        """Make the proxy stand for the models on the ranks, so ComfyUI does not load them here."""
        additional_models = self.proxy.additional_models
        for key, patchers in additional_models.items():
            additional_models[key] = [
                patcher for patcher in patchers if not any(map(patcher.is_clone, models))
            ]

        # A patch that holds the proxy's model gets the real one on the ranks.
        assert self._host.state_sync
        rank_copies = self._host.state_sync.known
        real_model = self._patcher.model
        proxy_model = self.proxy.model
        rank_copies[id(proxy_model)] = rank_copies[id(real_model)]
        rank_copies[id(proxy_model.diffusion_model)] = rank_copies[id(real_model.diffusion_model)]

        memory_proxies = []
        for model in models:
            memory_proxies += Resident.of(model).proxies(model, workers)
        self.proxy.set_additional_models("blockstride", memory_proxies)

    def _load_on_ranks(
        self,
        models: Sequence[ModelPatcher],
        workers: Sequence[Any],
        shape: Sequence[int],
        conds: dict[str, Any],
        stored_bytes: float,
    ) -> None:
        """Load the models onto the ranks' devices, leaving free what each rank needs to sample."""
        placement = self._placement
        layout = placement.layout

        def on_one_rank(activation_bytes: float) -> float:
            shard_bytes = activation_bytes * placement.activation_share + stored_bytes
            return shard_bytes / layout.data + placement.reserve

        # ComfyUI estimates a call with both CFG branches in a batch, and one with a single branch.
        batched_bytes, minimum_bytes = sampler_helpers.estimate_memory(self.proxy, shape, conds)
        wanted_bytes = batched_bytes if layout.cfg == 1 else minimum_bytes
        residents = [Resident.of(model) for model in dict.fromkeys(models)]
        free_bytes = load_on_ranks(
            residents, workers, on_one_rank(wanted_bytes), on_one_rank(minimum_bytes)
        )
        self.proxy.free_on_ranks = (free_bytes - placement.reserve) * layout.data

    def _call_on_ranks(self, invocation: Invocation) -> Any:
        """Make a call that the proxy has received: a forward pass, or any other method's."""
        invocation = with_recipes(invocation)
        hooks = Hooks.of(self._patcher, self.proxy.current_hooks)
        if invocation.method in _FORWARD_METHODS and "transformer_options" in invocation.kwargs:
            return self._cfg_threads.ask(self._describe_forward(invocation, hooks))

        spec = self._host.workload.spec
        block_paths = [f"{stage.blocks}." for stage in spec.stages] if spec else []
        needs_blocks = invocation.method.startswith((*block_paths, *_FORWARD_METHODS))
        if self._placement.shares[0] and needs_blocks:
            raise CannotSend(f"another node calls its {invocation.method}, which no rank has whole")
        return self._run.begin().on_first_rank(HostCall((invocation, hooks), None))

    def _describe_forward(self, invocation: Invocation, hooks: Hooks | None) -> HostCall:
        """Return a forward pass as the run takes it, with only the options that ranks need."""
        workload = self._host.workload
        host_options = invocation.kwargs["transformer_options"]
        options = patches.options_for_ranks(host_options)
        if invocation.method == "forward":  # which will run these wrappers on the ranks
            wrappers = host_options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)
            if wrappers:
                only_those = {WrappersMP.DIFFUSION_MODEL: wrappers}
                options = {**host_options, "wrappers": only_those, "callbacks": {}}
        label = options.pop(LABEL_KEY, None)
        kwargs = invocation.kwargs | {"transformer_options": options}
        invocation = replace(invocation, kwargs=kwargs)

        leaves = tree_leaves((invocation.args, invocation.kwargs))
        latent = next(leaf for leaf in leaves if isinstance(leaf, Tensor))
        samples = len(latent) // patches.count_branches(options)
        constraints = patches.constraints(workload.model, options, workload.author)
        positional = {str(index): value for index, value in enumerate(invocation.args)}
        return HostCall(
            (invocation, hooks),
            label,
            constraints,
            samples,
            arguments=positional | invocation.kwargs,
            patches=patches.patch_state(options),
        )

    def _call_cfg_groups(self, calls: Mapping[int, HostCall]) -> dict[int, Any]:
        """Make one call on each of these CFG groups, side by side, and return their outputs."""
        group_count = self._placement.layout.cfg
        placed = [call._replace(cfg_group=(group, group_count)) for group, call in calls.items()]
        return dict(zip(calls, self._run.call(placed), strict=True))


def _is_same_model(candidate: ModelPatcher, patcher: ModelPatcher) -> bool:
    """Return whether it is the patcher or a clone with the same patches, as a wrapper may pass."""
    if candidate.model is not patcher.model or candidate.patches_uuid != patcher.patches_uuid:
        return False
    candidate_patches = list(map(id, candidate.object_patches.values()))
    return candidate_patches == list(map(id, patcher.object_patches.values()))
