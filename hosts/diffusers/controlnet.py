"""Runs a pipeline's ControlNet on ranks, by sequence parallelism."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from ...core.base.errors import CannotSend
from ...core.base.model_call import Constraints
from ...core.comm.cards import move_tensors
from ...core.comm.layout import MODEL_PARALLEL, Layout
from ...core.comm.mesh import model_groups_of
from ...core.patches.rng import result_without_noise, with_rng
from ...core.patches.tracking import ChangeTracker
from ...core.patches.views import ModuleAttributes
from ...core.patches.weights import WatchedWeights
from ...core.patches.writes import WriteWatch
from ...core.policy.layouts import controlnet_layout
from ...core.runtime import rank_jobs
from ...core.workers.worker import members
from .adapters import RankAdapter
from .arguments import arguments_by_name, first_tensor
from .model_copy import HOST_ONLY_ATTRIBUTES
from .ranks import AnyWorker, Ranks
from .spec_lookup import spec_of
from .stages import ParallelStage, Reporter, StageCall, StageOutcome


class ParallelControlNet(ParallelStage):
    """A ControlNet whose tokens ranks share. It keeps each block's output, so they gather each."""

    def __init__(self, model: nn.Module, ranks: Ranks, report: Reporter) -> None:
        super().__init__(model, ranks, report)
        self._workers: list[AnyWorker] = []
        """The ranks that have the model, until the pipeline's call ends."""
        self._watch = WriteWatch()
        self._has_changed: Callable[[], bool] = lambda: True

    def rest(self) -> None:
        super().rest()
        self._watch.stop()
        self._workers = []

    def run_on_ranks(self, layout: Layout, call: StageCall) -> StageOutcome:
        spec, why_no_spec = spec_of(self.model)
        if spec is None:
            raise CannotSend(why_no_spec)
        pool = self.ranks.pool
        layout = controlnet_layout(layout.devices, layout.speeds)
        is_on_ranks = bool(self._workers) and set(self._workers) <= set(pool.workers)
        if not is_on_ranks or self._has_changed():
            self._send(layout.devices)

        workers = self._workers
        ((_, model_group),) = model_groups_of(layout, members(workers), *MODEL_PARALLEL)
        run_key = (self.resident.key, "run")
        make_adapter = partial(RankAdapter, self.resident.key, None, None)
        pool.tell(workers, rank_jobs.begin, make_adapter, run_key, spec, {})

        arguments = arguments_by_name(self.model, call.args, call.kwargs)
        request = rank_jobs.RankCall(arguments, model_group, Constraints(between_blocks=True))
        job: tuple[object, ...] = (with_rng, {}, rank_jobs.evaluate, run_key, request)
        try:
            answers = pool.call(dict.fromkeys(workers, job), self.ranks.poll)
            reply = result_without_noise(answers[0])
        finally:
            pool.tell(workers, rank_jobs.end, run_key)

        input_device = first_tensor((call.args, call.kwargs)).device
        figures = {"devices": list(layout.devices)}
        return StageOutcome(move_tensors(reply.output, input_device), str(layout), figures)

    def _send(self, devices: Sequence[str]) -> None:
        """Send the model, and watch for what a step's callback may do to it."""
        workers = self.start_group(devices)
        self.resident.send(workers)
        self._workers = workers

        self._watch.stop()
        self._watch = WriteWatch()
        self._watch.start()
        weights = WatchedWeights(self.model, self._watch)
        tracker = ChangeTracker(self._watch)
        for path, module in self.model.named_modules():
            view = ModuleAttributes(module, HOST_ONLY_ATTRIBUTES.__contains__)
            tracker.add(path, view, view.read())
        self._has_changed = lambda: weights.have_changed() or bool(tracker.changes())
