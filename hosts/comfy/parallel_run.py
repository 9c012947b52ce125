"""One sampling run on ranks, from the host's side."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from comfy import sampler_helpers
from comfy.model_management import cuda_device_context, loaded_models
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.blocks.family import Family
from ...core.cache.settings import BlockSettings
from ...core.parallel.group import transport
from ...core.parallel.layout import Layout
from ...core.workers.lanes import Lanes
from ...core.workers.pool import Job, Worker, members
from ...core.workers.wire import CannotSend, Known
from . import patches
from .cache_run import TICKET
from .evaluation import Hook, Hooks, Reply, Voting, begin, evaluate, guest
from .ranks import POOL, poll
from .resident import Resident, finish, hand_over, load
from .standin import Invocation, StandIn, layers_on_ranks


class ParallelRun:
    """Raises `CannotSend`, at the start or in any model call, on meeting something that would not reach the ranks."""

    def __init__(
        self, patcher: ModelPatcher, layout: Layout, family: Family | None, cache: BlockSettings | None
    ) -> None:
        self._patcher, self._layout, self._family, self._cache = patcher, layout, family, cache
        self._guests = patches.guests(patcher.model_options["transformer_options"])
        self._known = {id(patch): (guest, index) for index, patch in enumerate(self._guests)}
        held = [getattr(value, "patcher", value) for patch in self._guests for value in vars(patch).values()]
        self._others = list(dict.fromkeys(value for value in held if isinstance(value, ModelPatcher)))
        patches.check_options(patcher.model_options["transformer_options"], self._known)
        for model in (patcher, *self._others):
            hand_over(model, layout.devices)
        self._modules = list(patcher.model.modules())

        self._workers = POOL.start(layout.devices)
        self._teams = [self._workers[at : at + layout.ulysses] for at in range(0, len(self._workers), layout.ulysses)]
        self._lanes = Lanes(layout.cfg, self._round)
        self.stand_in = StandIn.of(patcher, self._remote)
        self._notices: dict[str, None] = {}
        self._calls = self._rounds = 0
        self._undo = ExitStack()

    def prepare(self, executor: Any, patcher: ModelPatcher, shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
        """The PREPARE_SAMPLING wrapper."""
        if patcher is not self._patcher:
            return executor(patcher, shape, conds, *args, **kwargs)
        if any(other.model is patcher.model for other in loaded_models()):
            raise CannotSend("the guider also runs a second copy of it")
        workers, resident = self._workers, Resident.of(patcher)
        # The vote needs a group of all; CFG parallel alone needs none.
        POOL.join(workers, [*self._teams, workers if self._cache else []], poll)
        resident.send(patcher, workers, patcher.model_dtype(), "unet")
        parts = self._send_others()
        job = begin, resident.key, self._family, self._cache, self._guests
        POOL.call(dict.fromkeys(workers, job), poll, refused=(ModelPatcher,), known=parts)

        needed = list(dict.fromkeys([patcher, *(model for patch in self._guests for model in patch.models())]))
        proxies = [proxy for model in needed for proxy in Resident.of(model).proxies(model, workers)]
        self.stand_in.set_additional_models("blockstride", proxies)
        prepared = executor(self.stand_in, shape, conds, *args, **kwargs)
        self.stand_in.pre_run()
        memory, least = sampler_helpers.estimate_memory(self.stand_in, shape, conds)
        memory = memory if len(self._teams) == 1 else least
        self.stand_in.free_on_ranks = load([Resident.of(model) for model in needed], workers, memory, least)
        self._undo.enter_context(layers_on_ranks(patcher, self._remote))
        return prepared

    def together(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Runs tasks that call the model, as many at once as there are teams."""
        inference, grad, width = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), len(self._teams)
        device = self._patcher.load_device

        def as_here(task: Callable[[], Any]) -> Callable[[], Any]:
            def in_lane() -> Any:  # these modes belong to a thread
                with torch.inference_mode(inference), torch.set_grad_enabled(grad), cuda_device_context(device):
                    return task()

            return in_lane

        waves = [[as_here(task) for task in tasks[at : at + width]] for at in range(0, len(tasks), width)]
        return [result for wave in waves for result in self._lanes.run(wave)]

    def summary(self) -> tuple[str, list[str], dict[str, Any]]:
        layout, notices = self._layout, list(self._notices)
        if layout.cfg > 1 and self._calls == self._rounds:
            notices.append(
                "Conditionings never ran side by side (the sampler's cfg is 1, or a patch needs them in one batch), "
                "so some ranks idled. Use ulysses in place of cfg."
            )
        links = sorted({transport([w.device for w in team]) for team in self._teams if len(team) > 1})
        line = f"{layout} over {' and '.join(links)}" if links else str(layout)
        figures = {"devices": list(layout.devices), "ulysses": layout.ulysses, "cfg": layout.cfg}
        return f"{line}, {self._calls} model calls", notices, figures | {"calls": self._calls, "rounds": self._rounds}

    def close(self) -> None:
        self._lanes.close()
        self._undo.close()
        self.stand_in.retire()
        finish(self._workers)
        del self._lanes  # it refers back to this run, and the model must not wait for the garbage collector

    def _send_others(self) -> Known:
        """The models that patches hold: a control model, and the VAE that encodes its picture."""
        vaes = {v.patcher: v.vae_dtype for patch in self._guests for v in vars(patch).values() if isinstance(v, VAE)}
        parts: dict[int, tuple[Any, ...]] = {}
        for model in self._others:
            Resident.of(model).send(model, self._workers, vaes.get(model), "vae")
            parts |= Resident.of(model).parts(model)
        return parts

    def _remote(self, call: Invocation) -> Any:
        refs, active = list(self._patcher.hook_patches), getattr(self.stand_in.current_hooks, "hooks", ())
        found = tuple(Hook(refs.index(hook.hook_ref), hook.strength) for hook in active if hook.hook_ref in refs)
        hooks = Hooks(found) if found else None
        if call.method in ("forward", "_forward") and "transformer_options" in call.kwargs:
            return self._lanes.ask((call, hooks))
        job = evaluate, call, hooks, members(self._workers[:1]), None
        (reply,) = POOL.call({self._workers[0]: job}, poll, self._patcher.load_device, refused=(ModelPatcher,))
        return self._here(reply)

    def _here(self, reply: Reply) -> Any:
        if reply.stateful_patch:
            raise CannotSend(f"the patch {reply.stateful_patch} keeps state from call to call")
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._patcher.load_device), reply.output)

    def _round(self, calls: Mapping[int, tuple[Invocation, Hooks | None]]) -> dict[int, Any]:
        """Gives each lane's model call to its team."""
        patches.check_modules(self._modules)
        options = {lane: call.kwargs["transformer_options"] for lane, (call, _) in calls.items()}
        tickets = {lane: options[lane].get(TICKET) for lane in calls}
        teams = {lane: self._team(lane, options[lane]) for lane in calls}
        everyone = members(worker for lane, team in teams.items() for worker in team if tickets[lane])
        side_by_side = any(ticket and ticket.leader and not ticket.leader.outcome for ticket in tickets.values())
        jobs: dict[Worker, Job] = {}
        for lane, (call, hooks) in calls.items():
            sent = patches.for_ranks(options[lane])
            voting, ticket = None, sent.pop(TICKET, None)
            if ticket:
                leader = next((other for other in calls if ticket.leader and tickets[other] is ticket.leader), lane)
                voters = everyone if side_by_side else () if ticket.leader else members(teams[lane])
                voting = Voting(ticket, voters, members(teams[leader]))
            call = replace(call, kwargs=call.kwargs | {"transformer_options": sent})
            jobs |= dict.fromkeys(teams[lane], (evaluate, call, hooks, members(teams[lane]), voting))
        try:
            replies = POOL.call(jobs, poll, self._patcher.load_device, refused=(ModelPatcher,), known=self._known)
        except CannotSend:
            for sent in options.values():
                patches.check_options(sent, self._known)  # names the patch
            raise

        self._calls, self._rounds = self._calls + len(calls), self._rounds + 1
        firsts = {lane: replies[list(jobs).index(team[0])] for lane, team in teams.items()}
        for lane, reply in firsts.items():
            if tickets[lane]:
                tickets[lane].outcome = reply.outcome
        return {lane: self._here(reply) for lane, reply in firsts.items()}

    def _team(self, lane: int, options: patches.Options) -> Sequence[Worker]:
        team = self._teams[lane]
        if len(team) > 1 and (names := patches.need_all_tokens(options)):
            self._notices[f"The patch {names[0]} may need all tokens at once, so its calls were not split."] = None
            return team[:1]
        if len(team) > 1 and patches.between_blocks(options):
            self._notices["A patch runs between blocks, so ranks also exchanged all tokens after each block."] = None
        return team
