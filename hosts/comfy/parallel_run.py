"""One sampling run on ranks, from the host's side."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from comfy import sampler_helpers
from comfy.model_management import cuda_device_context
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...core.cache.settings import DBCacheSettings
from ...core.parallel.group import transport
from ...core.parallel.layout import Layout
from ...core.workers.lanes import Lanes
from ...core.workers.pool import Job, Worker, members
from ...core.workers.wire import CannotSend
from . import patches
from .cache_run import TICKET
from .evaluation import Caching, evaluate
from .ranks import POOL, poll
from .resident import Resident, finish, leave_device
from .standin import StandIn


class ParallelRun:
    """Raises `CannotSend`, at the start or in any model call, on meeting something that would not reach the ranks."""

    def __init__(self, patcher: ModelPatcher, layout: Layout, cache: DBCacheSettings | None) -> None:
        patches.check_patcher(patcher)
        patches.check_options(patcher.model_options["transformer_options"])
        if patcher.load_device.type == "cpu" and set(layout.devices) != {"cpu"}:
            raise CannotSend("it is assigned to the CPU")
        leave_device(patcher)
        self._modules = list(patcher.model.modules())
        patches.check_modules(self._modules)

        self._patcher, self._layout, self._cache = patcher, layout, cache
        self._resident = Resident.of(patcher)
        self._workers = POOL.start(layout.devices)
        self._teams = [self._workers[at : at + layout.ulysses] for at in range(0, len(self._workers), layout.ulysses)]
        self._lanes = Lanes(layout.cfg, self._round)
        self.stand_in = StandIn.of(patcher, self._lanes.ask)
        self._notices: dict[str, None] = {}
        self._calls = self._rounds = 0

    def prepare(self, executor: Any, patcher: ModelPatcher, shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
        """The PREPARE_SAMPLING wrapper."""
        if patcher is not self._patcher:
            return executor(patcher, shape, conds, *args, **kwargs)
        # The vote needs a group of all; CFG parallel alone needs none.
        POOL.join(self._workers, [*self._teams, self._workers if self._cache else []], poll)
        self._resident.send(patcher, self._workers, patcher.model_dtype(), "unet")
        self.stand_in.set_additional_models("blockstride", self._resident.proxies(patcher, self._workers))
        prepared = executor(self.stand_in, shape, conds, *args, **kwargs)
        self.stand_in.pre_run()
        memory, least = sampler_helpers.estimate_memory(self.stand_in, shape, conds)
        self.stand_in.free_on_ranks = self._resident.load(
            self._workers, memory if len(self._teams) == 1 else least, least
        )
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
        self.stand_in.retire()
        finish(self._workers)
        del self._lanes  # it refers back to this run, and the model must not wait for the garbage collector

    def _round(self, calls: Mapping[int, dict[str, Any]]) -> dict[int, Tensor]:
        """Gives each lane's model call to its team."""
        patches.check_modules(self._modules)
        options = {lane: call["transformer_options"] for lane, call in calls.items()}
        tickets = {lane: options[lane].get(TICKET) for lane in calls}
        teams = {lane: self._team(lane, options[lane]) for lane in calls}
        voters = members(worker for team in teams.values() for worker in team)
        jobs: dict[Worker, Job] = {}
        for lane, call in calls.items():
            sent = patches.for_ranks(options[lane])
            caching, ticket = None, sent.pop(TICKET, None)
            if self._cache and ticket:
                leader = next((other for other in calls if tickets[other] is ticket.leader), lane)
                caching = Caching(self._cache, ticket, voters, members(teams[leader]))
            job = evaluate, self._resident.key, call | {"transformer_options": sent}, members(teams[lane]), caching
            jobs |= dict.fromkeys(teams[lane], job)
        try:
            replies = dict(
                zip(jobs, POOL.call(jobs, poll, self._patcher.load_device, refused=(ModelPatcher,)), strict=True)
            )
        except CannotSend:
            for sent in options.values():
                patches.check_options(sent)  # names the patch
            raise

        self._calls, self._rounds = self._calls + len(calls), self._rounds + 1
        outputs = {}
        for lane, call in calls.items():
            output, outcome = replies[teams[lane][0]]
            outputs[lane] = output.to(call["x"].device)
            if tickets[lane]:
                tickets[lane].outcome = outcome
        return outputs

    def _team(self, lane: int, options: patches.Options) -> Sequence[Worker]:
        team = self._teams[lane]
        if len(team) > 1 and (names := patches.need_all_tokens(options)):
            self._notices[f"The patch {names[0]} may need all tokens at once, so its calls were not split."] = None
            return team[:1]
        if len(team) > 1 and patches.between_blocks(options):
            self._notices["A patch runs between blocks, so ranks also exchanged all tokens after each block."] = None
        return team
