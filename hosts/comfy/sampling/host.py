"""One sampling run on ranks, from the host's side."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from comfy import sampler_helpers
from comfy.model_management import cuda_device_context, loaded_models
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from ....core.blocks.compiled import CompileSettings
from ....core.blocks.family import Family
from ....core.cache.settings import BlockSettings
from ....core.parallel.batch import joined
from ....core.parallel.cards import moved
from ....core.parallel.group import transport
from ....core.parallel.mesh import PIPELINES, Team, groups_of
from ....core.parallel.pipefusion import Turns
from ....core.run.savings import Saved
from ....core.workers.side_by_side import Lanes
from ....core.workers.wire import CannotSend, Known
from ....core.workers.worker import Worker, members
from ..models import patches
from ..ranks.model_jobs import Hooks
from ..ranks.pool import POOL, poll
from ..ranks.send_model import Resident, finish, hand_over, load
from ..stages.controlnet import for_ranks, placed_with
from .cache_run import TICKET
from .calls import Reply, begin, end, evaluate, guest
from .rounds import Dealer
from .stand_in import Invocation, StandIn, layers_on_ranks
from .workload import Placement


class ParallelRun:
    """Raises `CannotSend`, at the start or in any model call, on meeting something that would not reach the ranks."""

    def __init__(
        self,
        patcher: ModelPatcher,
        placement: Placement,
        family: Family | None,
        cache: BlockSettings | None,
        compile: CompileSettings | None,
        sigmas: Tensor,
    ) -> None:
        self._patcher, self._placement, self._family, self._cache = patcher, placement, family, cache
        self._layout = layout = placement.layout
        self._compile = compile
        self.saved: dict[Worker, Saved] = {}
        self._guests = patches.guests(patcher.model_options["transformer_options"])
        self._known = {id(patch): (guest, index) for index, patch in enumerate(self._guests)}
        held = [getattr(value, "patcher", value) for patch in self._guests for value in vars(patch).values()]
        self._others = list(dict.fromkeys(value for value in held if isinstance(value, ModelPatcher)))
        patches.check_options(patcher.model_options["transformer_options"], self._known)
        for model in (patcher, *self._others):
            hand_over(model, layout.devices)
        self._watch = patches.ModuleWatch(patcher.model.modules())

        self._workers = POOL.start(layout.devices, poll)
        self._groups = groups_of(layout, self._workers)
        turns = Turns(sigmas.tolist(), placement.warmup_steps)
        self._dealer = Dealer(layout, self._workers, patcher.get_model_object("diffusion_model"), turns)
        self._lanes = Lanes(layout.cfg, self._round)
        self.stand_in = StandIn.of(patcher, self._remote)
        if placement.dtype:
            self.stand_in.object_patches["manual_cast_dtype"] = placement.dtype
        self._tally: Counter[str] = Counter()
        self._overheads: list[float] = []
        self._weights: list[int] = []
        self._seconds = 0.0
        self._computing, self._memory = dict.fromkeys(self._workers, 0.0), dict.fromkeys(self._workers, 0)
        self._undo = ExitStack()

    def prepare(self, executor: Any, patcher: ModelPatcher, shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
        """The PREPARE_SAMPLING wrapper."""
        if patcher is not self._patcher:
            return executor(patcher, shape, conds, *args, **kwargs)
        if any(other and other.model is patcher.model for other in loaded_models()):
            raise CannotSend("the guider also runs a second copy of it")
        workers, resident = self._workers, Resident.of(patcher)
        # The vote needs a group of all; CFG and data parallel alone need none.
        POOL.join(
            workers, [*self._groups, workers if self._cache else []], poll, groups_of(self._layout, workers, PIPELINES)
        )
        placement = self._placement
        resident.send(patcher, workers, patcher.model_dtype(), "unet", placement.shares, bool(placement.dtype))
        parts = self._send_others()
        job = begin, resident.key, self._family, self._cache, self._compile, self._guests
        POOL.call(dict.fromkeys(workers, job), poll, refused=(ModelPatcher,), known=parts)

        controls = self._undo.enter_context(placed_with(conds, workers, resident.key))
        needed = list(dict.fromkeys([patcher, *(model for patch in self._guests for model in patch.models())]))
        proxies = [proxy for model in needed for proxy in Resident.of(model).proxies(model, workers)]
        self.stand_in.set_additional_models("blockstride", proxies)
        prepared = executor(self.stand_in, shape, conds, *args, **kwargs)
        self.stand_in.pre_run()
        memory, least = sampler_helpers.estimate_memory(self.stand_in, shape, conds)
        memory, least = (size / self._layout.data + placement.reserve for size in (memory, least))
        memory = memory if self._layout.cfg == 1 else least
        needed += [control.control_model_wrapped for control in controls if control.workers]
        free = load([Resident.of(model) for model in dict.fromkeys(needed)], workers, memory, least)
        self.stand_in.free_on_ranks = (free - placement.reserve) * self._layout.data
        self._weights = [worker.notes["usage"][resident.key] for worker in workers]
        self._undo.enter_context(layers_on_ranks(patcher, self._remote))
        return prepared

    def together(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Runs tasks that call the model, as many at once as there are lanes."""
        inference, grad, width = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), self._layout.cfg
        device = self._patcher.load_device

        def as_here(task: Callable[[], Any]) -> Callable[[], Any]:
            def in_lane() -> Any:  # these modes belong to a thread
                with torch.inference_mode(inference), torch.set_grad_enabled(grad), cuda_device_context(device):
                    return task()

            return in_lane

        waves = [[as_here(task) for task in tasks[at : at + width]] for at in range(0, len(tasks), width)]
        return [result for wave in waves for result in self._lanes.run(wave)]

    def summary(self) -> tuple[str, list[str], dict[str, Any]]:
        layout, notices = self._layout, list(self._dealer.notices)
        if layout.cfg > 1 and self._tally["calls"] == self._tally["rounds"]:
            notices.append(
                "Conditionings never ran side by side (the sampler's cfg is 1, or a patch needs them in one batch), "
                "so some ranks idled. Use ulysses in place of cfg."
            )
        if layout.bands > 1 and not (self._tally["calls_in_bands"] or notices):
            notices.append("No call ran in bands, since the run ended within warmup_steps.")
        links = sorted({transport([worker.device for worker in group]) for group in self._groups})
        line = f"{layout} over {' and '.join(links)}" if links else str(layout)
        figures = {"devices": list(layout.devices), **layout.degrees, "bands": layout.bands, **self._tally}
        figures |= {"speeds": list(layout.speeds or [1.0] * layout.size()), "weight_bytes": self._weights}
        figures |= {"overhead_seconds": statistics.median(self._overheads or [0])}
        figures |= {"compute_seconds": list(self._computing.values()), "memory_bytes": list(self._memory.values())}
        figures |= {"wait_seconds": [max(self._seconds - own, 0.0) for own in self._computing.values()]}
        return f"{line}, {self._tally['calls']} model calls", notices, figures

    def close(self) -> None:
        self._lanes.close()
        self._undo.close()
        self.stand_in.retire()
        POOL.tell(self._workers, end)
        finish(self._patcher, self._workers)
        del self._lanes  # it refers back to this run, and the model must not wait for the garbage collector

    def _send_others(self) -> Known:
        """The models that patches hold: a control model, and the VAE that encodes its picture."""
        vaes = {v.patcher: v.vae_dtype for patch in self._guests for v in vars(patch).values() if isinstance(v, VAE)}
        parts: dict[int, tuple[Any, ...]] = {}
        for model in self._others:
            Resident.of(model).send(model, self._workers, vaes.get(model))
            parts |= Resident.of(model).parts(model)
        return parts

    def _remote(self, call: Invocation) -> Any:
        call, hooks = for_ranks(call), Hooks.of(self._patcher, self.stand_in.current_hooks)
        if call.method in ("forward", "_forward") and "transformer_options" in call.kwargs:
            return self._lanes.ask((call, hooks))
        stages = tuple(f"{stage.blocks}." for stage in self._family.stages) if self._family else ()
        if self._placement.shares[0] and call.method.startswith((*stages, "forward", "_forward")):
            raise CannotSend(f"another node calls its {call.method}, which no rank has whole")
        job = evaluate, call, hooks, Team(self._layout.along(0), members(self._workers[:1])), None, None
        (reply,) = POOL.call({self._workers[0]: job}, poll, self._patcher.load_device, refused=(ModelPatcher,))
        return self._here(reply)

    def _here(self, reply: Reply) -> Any:
        if reply.stateful_patch:
            raise CannotSend(f"the patch {reply.stateful_patch} keeps state from call to call")
        return moved(reply.output, self._patcher.load_device)

    def _round(self, calls: Mapping[int, tuple[Invocation, Hooks | None]]) -> dict[int, Any]:
        """Gives each lane's model call to its teams."""
        start = time.perf_counter()
        (jobs, dealt), device, check = self._dealer.jobs(calls), self._patcher.load_device, self._watch.check
        try:
            answers = POOL.call(jobs, poll, device, refused=(ModelPatcher,), known=self._known, meanwhile=check)
        except CannotSend:
            for call, _ in calls.values():
                patches.check_options(call.kwargs["transformer_options"], self._known)  # names the patch
            raise

        replies, outputs = dict(zip(jobs, answers, strict=True)), {}
        self.saved |= {worker: reply.saved for worker, reply in replies.items()}
        for lane, parts in dealt.items():
            options, first = calls[lane][0].kwargs["transformer_options"], replies[parts[0].workers[0]]
            if ticket := options.get(TICKET):
                ticket.outcome = first.outcome
            found = [self._here(replies[worker]) for part in parts for worker in part.workers]
            outputs[lane] = joined([one for one in found if one is not None], len(options.get("cond_or_uncond", [0])))
            self._tally.update(calls=1, calls_in_bands=int(first.in_bands))
        self._tally.update(rounds=1, exchanged_bytes=sum(reply.sent for reply in answers))
        for worker, reply in replies.items():
            self._computing[worker] += reply.seconds - reply.waited
            self._memory[worker] = max(self._memory[worker], reply.memory)
        seconds = time.perf_counter() - start
        self._seconds += seconds
        self._overheads.append(seconds - max(reply.seconds for reply in answers))
        return outputs
