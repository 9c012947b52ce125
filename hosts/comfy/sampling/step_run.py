"""One sampling run with Fast Attention, a backend or compilation, from the host's side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from comfy.model_management import get_total_memory
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ....core.attention.fast import FastAttention
from ....core.attention.orders import FastSettings, Orders
from ....core.attention.plan import USUAL_WINDOW, Rows, policy, shares
from ....core.blocks.compiled import CompileSettings
from ....core.blocks.family import Family
from ....core.blocks.seam import seam
from ....core.parallel.layout import Layout
from ....core.plans import Setup
from ....core.run.savings import Saved, Summary, of_attention, of_backend, of_compiling
from ..models import patches
from ..models.backends import OVERRIDE, Backend, lacking, round_a_ring
from ..models.compiling import STOCK_KEY, stock_settings
from ..models.sizes import attention_width, reserving, token_grid
from . import conditionings
from .requests import BACKEND, COMPILE, FAST, WORK_UNITS
from .savings import ORDER, Savings


@dataclass
class Steps:
    """What the nodes ask for, as far as this model and machine allow."""

    fast: FastSettings | None = None
    rows: Rows = ()
    window: float = USUAL_WINDOW
    guided: bool = False
    backend: Backend | None = None
    compile: CompileSettings | None = None
    notices: dict[str, list[str]] = field(default_factory=lambda: {FAST: [], BACKEND: [], COMPILE: []})

    @property
    def wanted(self) -> bool:
        return bool(self.fast or self.backend or self.compile)

    @property
    def shares(self) -> bool:
        return self.guided and shares(self.rows)

    def give_up(self, why: str) -> bool:
        """Returns whether there was anything that needs the model's blocks."""
        names = [name for name, settings in ((FAST, self.fast), (COMPILE, self.compile)) if settings]
        self.fast, self.compile, self.rows = None, None, ()
        self.notices |= {name: [why] for name in names}
        return bool(names)


def settle(guider: Any, family: Family | None, no_record: str, setup: Setup, shapes: Sequence[Any]) -> Steps:
    patcher, steps = guider.model_patcher, Steps()
    asked = {name: request.settings for name in steps.notices if (request := patcher.get_attachment(name))}
    if BACKEND in asked:
        theirs = guider.model_options["transformer_options"].get(OVERRIDE)
        steps.backend = Backend.find(asked[BACKEND], theirs)
        if not steps.backend:
            steps.notices[BACKEND].append(lacking(asked[BACKEND]))
        elif theirs:
            steps.notices[BACKEND].append("Another node overrides attention. It is handed this backend, and decides.")
    if FAST in asked and family:
        model = patcher.get_model_object("diffusion_model")
        steps.guided = set(guider.conds) == {"positive", "negative"} and conditionings.has_negative(guider)
        steps.fast, size = asked[FAST], (len(family.blocks(model)), token_grid(model, shapes[0]))
        steps.rows, steps.window, steps.notices[FAST] = policy(asked[FAST].plan, setup, *size)
    elif FAST in asked:
        steps.notices[FAST].append(f"{no_record}, so the picture's tokens can't be found.")

    stock = stock_settings(patcher.model_options)
    if stock and COMPILE in asked:
        steps.notices[COMPILE].append("This node goes before TorchCompileModel, which is off.")
    steps.compile = asked.get(COMPILE, stock)
    if patcher.get_additional_models_with_key("multigpu"):
        steps.give_up(WORK_UNITS)
    if steps.compile:
        steps.compile, notices = steps.compile.available()
        steps.notices[COMPILE] += notices
    return steps


class StepRun:
    def __init__(self, steps: Steps, guider: Any, sigmas: Tensor, family: Family | None, shapes: Sequence[Any]) -> None:
        patcher: ModelPatcher = guider.model_patcher
        self._steps, self._family, self._model = steps, family, patcher.get_model_object("diffusion_model")
        self._dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model.get_dtype()
        self._width, self._planned, self._in_ram = attention_width(self._model, family), 0, False
        self.orders: Orders | None = None
        attention = FastAttention()
        if fast := steps.fast:
            room, company = fast.memory_gb * 2**30, max(len(conditionings.live(guider)), 1)
            self.orders = Orders(steps.rows, steps.window, sigmas.tolist(), room, company, steps.guided)
            self._planned = self.orders.needs(self._size(shapes[0]))
            self._in_ram = fast.in_ram(self._planned, get_total_memory(patcher.load_device))
            attention = fast.watcher or attention
            attention.notices = self.orders.notices
        self._savings = Savings(self._model, family, patcher.load_device, steps.compile, attention, {})

    def adjust(self, options: dict[str, Any]) -> None:
        """Changes this run's own `transformer_options`. A graph of the whole model would hold our layers."""
        if self._steps.backend:
            options[OVERRIDE] = self._steps.backend
        if self._steps.compile or self._steps.notices[COMPILE]:
            options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {}).pop(STOCK_KEY, None)

    def prepare(self, model: nn.Module, sharers: int, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The PREPARE_SAMPLING wrapper: ComfyUI leaves room for the stored tensors when it decides what to load."""
        with reserving(model, 0 if self._in_ram else self._planned / sharers):
            return executor(*args, **kwargs)

    def apply(self, model: nn.Module, remote: bool, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The APPLY_MODEL wrapper. It is outside a cache's, so that its seam is inside."""
        if executor.class_obj is not model:
            return executor(*args, **kwargs)
        x, sigma, concat, context, control, options = args
        order = None
        if self.orders is not None:
            shape = len(x), *(kwargs.get("latent_shapes") or [x.shape])[0][1:]
            (conditioning, view), sides = patches.identity(options, x.shape), tuple(options.get("cond_or_uncond", [0]))
            place = float(sigma.flatten()[0]), token_grid(self._model, shape), self._size(shape), self._in_ram
            order = self.orders.issue(sides, (conditioning, control is not None), view, *place)
        if remote:
            return executor(x, sigma, concat, context, control, {**options, ORDER: order}, **kwargs)
        with self._savings.applied(options, order) as layers:
            if not (self._family and layers):
                return executor(*args, **kwargs)
            with seam(self._model, self._family, layers):
                return executor(*args, **kwargs)

    def summaries(self, layout: Layout, on_ranks: Sequence[Saved]) -> dict[str, Summary]:
        saved, steps, found = on_ranks or [self._savings.saved], self._steps, {}
        if self.orders is not None:
            found[FAST] = of_attention(self.orders, saved, self._planned)
        if backend := steps.backend:
            notice = round_a_ring(backend) if layout.ring > 1 else ""
            found[BACKEND] = of_backend(backend.name, saved, lacking(backend.name), notice)
        if steps.compile:
            found[COMPILE] = of_compiling(steps.compile, saved)
        return found

    def close(self) -> None:
        """Whatever still refers to this run, as a traceback may, no longer keeps its tensors."""
        del self._savings

    def _size(self, shape: Sequence[int]) -> int:
        return int(shape[0] * math.prod(token_grid(self._model, shape)) * self._width * self._dtype.itemsize)
