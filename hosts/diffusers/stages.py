"""A pipeline's text encoders and ControlNets, on ranks."""

import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...core.base.errors import CannotSend
from ...core.base.model_call import Constraints
from ...core.base.notices import Report
from ...core.comm.cards import moved, rooms
from ...core.comm.layout import MODEL_PARALLEL, Layout
from ...core.comm.mesh import Members, model_groups_of
from ...core.models.block_hooks import wrapped
from ...core.models.encoders import encoder_spec
from ...core.models.layers import size_of
from ...core.parallel.weight_shares import shared_out
from ...core.patches.rng import result_without_noise, with_rng
from ...core.patches.state import Attributes
from ...core.patches.tracking import Tracker
from ...core.patches.weights import WatchedWeights
from ...core.patches.writes import WriteWatch
from ...core.policy.layouts import for_controlnet, for_encoder
from ...core.runtime import engine
from ...core.workers.rank import Rank
from ...core.workers.worker import members
from .adapters import RankAdapter
from .ranks import Ranks
from .send_model import OF_THIS_PROCESS, Resident, why_not_tensor
from .specs import TEXT_BLOCKS, first_tensor, spec_of

Reporter = Callable[[Report, float], None]


def named(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of a call's arguments, by name and in the order of the signature."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
    return {name: given[name] for name in names if name in given} | given


class Spread(ABC):
    """A module whose calls go to the ranks, or stay here with a notice."""

    stays = False

    def __init__(self, model: Any, ranks: Ranks, report: Reporter) -> None:
        self.model, self.ranks, self._report = model, ranks, report
        self.resident = Resident(model, ranks, self.stays)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self.resident.come_home)
        stack.enter_context(wrapped(self.model, self.call, "_call_impl"))

    def call(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        (layout, notices), start = self.ranks.fit(), time.perf_counter()
        try:
            if len(layout.devices) > 1:
                result, line, figures = self.on_ranks(layout, stock, args, kwargs)
                self._report((line, notices, figures), time.perf_counter() - start)
                return result
        except CannotSend as error:
            notices.append(f"It ran in this process, because {error}.")
        self.resident.come_home()
        result = stock(*args, **kwargs)
        self._report(("one process", notices, {"devices": []}), time.perf_counter() - start)
        return result

    def rest(self) -> None:
        """At the end of the pipeline's call."""
        self.resident.rest()

    @abstractmethod
    def on_ranks(
        self, layout: Layout, stock: Any, args: Any, kwargs: Any
    ) -> tuple[Any, str, dict[str, Any]]:
        """The result, and the report's line and figures. Raises `CannotSend`."""

    def started(self, devices: Sequence[str]) -> list[Any]:
        workers: list[Any] = self.ranks.pool.start(devices, self.ranks.poll)
        self.ranks.pool.join(workers, [workers], self.ranks.poll)
        return workers


class TextEncoder(Spread):
    """Each rank runs the whole encoder, with a slice of every block."""

    def __init__(
        self, model: nn.Module, ranks: Ranks, report: Reporter, smallest_gb: float
    ) -> None:
        super().__init__(model, ranks, report)
        self._smallest_gb, self._generating = smallest_gb, False

    def install(self, stack: ExitStack) -> None:
        super().install(stack)
        if hasattr(self.model, "generate"):
            stack.enter_context(wrapped(self.model, self._generate, "generate"))

    def _generate(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.resident.come_home()
        self._generating = True
        try:
            return stock(*args, **kwargs)
        finally:
            self._generating = False

    def on_ranks(
        self, layout: Layout, stock: Any, args: Any, kwargs: Any
    ) -> tuple[Any, str, dict[str, Any]]:
        model = self.model
        if self._generating or kwargs.get("output_attentions"):
            raise CannotSend("it generates text, or gives each head's attention")
        spec = encoder_spec(
            model, lambda block: TEXT_BLOCKS.get(type(block).__name__), self._smallest_gb
        )
        if any(getattr(block, "is_decoder", False) for _, block in spec.blocks(model)):
            raise CannotSend("it is no T5 encoder, but has a decoder too")
        if why := why_not_tensor([block for _, block in spec.blocks(model)]):
            raise CannotSend(why)
        layout = for_encoder(layout, len(spec.blocks(model)), sliceable=True)
        workers = self.started(layout.devices)
        held = self.resident.send(
            workers, shared_out(model, size_of(model), spec, layout, rooms(layout.devices))
        )
        job: Any = with_rng, {}, _encode, self.resident.key, members(workers), args, kwargs
        result = result_without_noise(
            self.ranks.pool.call(dict.fromkeys(workers, job), self.ranks.poll)[0]
        )
        self.resident.rest()
        if kwargs.get("output_hidden_states") and getattr(result, "hidden_states", ()) is None:
            raise CannotSend("its copies on the ranks gave no hidden states")
        figures = {
            "devices": list(layout.devices),
            "model_bytes": size_of(model),
            "weight_bytes": held,
        }
        return moved(result, first_tensor((args, kwargs)).device), str(layout), figures


def _encode(rank: Rank, key: Any, model_group: Members, args: Any, kwargs: Any) -> Any:
    """A rank's job. What the model kept for generating has only this rank's heads, so it is left out."""
    kept = rank.kept[key]
    kept.exchanges.group = rank.group(model_group)
    args, kwargs = moved((args, kwargs), rank.device)
    output = kept.model(*args, **kwargs)
    if isinstance(output, Mapping):
        output = type(output)(
            **{name: one for name, one in output.items() if isinstance(one, Tensor | tuple)}
        )
    return output if rank.member == model_group[0] else None


class ControlNet(Spread):
    """Ranks share its tokens. It keeps every block's output, so they gather after each."""

    def __init__(self, model: nn.Module, ranks: Ranks, report: Reporter) -> None:
        super().__init__(model, ranks, report)
        self.ready: list[Any] = []
        """The ranks that have it, until the pipeline's call ends."""
        self._watch = WriteWatch()
        self._has_changed: Callable[[], bool] = lambda: True

    def rest(self) -> None:
        super().rest()
        self._watch.stop()
        self.ready = []

    def _send(self, devices: Sequence[str]) -> None:
        """Send it, and watch for what a step's callback may do to it."""
        self.resident.send(workers := self.started(devices))
        self.ready = workers
        self._watch.stop()
        self._watch = WriteWatch()
        self._watch.start()
        weights = WatchedWeights(self.model, self._watch)
        attributes = Tracker(self._watch)
        for path, module in self.model.named_modules():
            view = Attributes(module, OF_THIS_PROCESS.__contains__)
            attributes.add(path, view, view.read())
        self._has_changed = lambda: weights.have_changed() or bool(attributes.changes())

    def on_ranks(
        self, layout: Layout, stock: Any, args: Any, kwargs: Any
    ) -> tuple[Any, str, dict[str, Any]]:
        (spec, why_no_spec), pool, key = spec_of(self.model), self.ranks.pool, self.resident.key
        if spec is None:
            raise CannotSend(why_no_spec)
        layout = for_controlnet(layout.devices, layout.speeds)
        if not (self.ready and set(self.ready) <= set(pool.workers)) or self._has_changed():
            self._send(layout.devices)
        ((_, model_group),) = model_groups_of(layout, members(self.ready), *MODEL_PARALLEL)
        pool.tell(
            self.ready, engine.begin, partial(RankAdapter, key, None, None), (key, "run"), spec, {}
        )
        constraints = Constraints(between_blocks=True)
        ask = engine.Ask(named(self.model, args, kwargs), model_group, constraints)
        job: Any = with_rng, {}, engine.evaluate, (key, "run"), ask
        try:
            reply = result_without_noise(
                pool.call(dict.fromkeys(self.ready, job), self.ranks.poll)[0]
            )
        finally:
            pool.tell(self.ready, engine.end, (key, "run"))
        return (
            moved(reply.output, first_tensor((args, kwargs)).device),
            str(layout),
            {"devices": list(layout.devices)},
        )
