"""Decides what goes first when requests, Accelerate and the user's own setup meet.

A *subject* is something that only one party can decide on, such as the cache or the ranks. A
*request* is the user's choice on a subject, made by name through a node or a function.

1. `resolve` weighs the requests against what the host does already, and says which subjects
   Accelerate must leave to others.
2. `in_the_way` says which part of the user's setup an optimization that nobody requested would
   disturb. That optimization then gives way.

Hosts only gather the facts and carry out the decision. A fact that is costly to find is passed as a
function, which is called only if the decision depends on it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..models.compiled import CompileSettings
from ..optimizations.backend import Backend
from ..optimizations.chunks import Chunks
from ..optimizations.compilation import Compilation
from ..optimizations.fast_attention.adaptive import SparseAttention
from ..optimizations.step_cache.auto_cache import AutoCache
from ..runtime.optimization import PARALLEL, OptimizationConfig

CACHE = AutoCache.name
BACKEND = Backend.name
FAST_ATTENTION = SparseAttention.name
COMPILE = Compilation.name
CHUNKS = Chunks.name


@dataclass(frozen=True)
class Request:
    """The user's choice on one subject."""

    title: str
    """The node or function that made it, as reports name it."""
    optimization: OptimizationConfig | None = None
    """None for the ranks."""

    @property
    def stays_outside_model(self) -> bool:
        """Whether it only forecasts predictions, and so hooks no block and no attention."""
        return self.optimization is not None and self.optimization.kind.predicts


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    """What bears on the requests of one run. An empty name means that there is no such thing."""

    host_cache: str = ""
    """The name of the host's own cache, if the user has put it after ours."""
    host_split: str = ""
    """The name of the host's own way to run the model on several GPUs, if that is on."""
    other_forecaster: str = ""
    """The name of another run that forecasts this run's predictions too."""
    convertible_compile: Callable[[], CompileSettings | None] = lambda: None
    """Returns the settings of the user's torch.compile, if the host can take it off the model."""
    any_request_overrules_compile: bool = False
    """Whether every request ends the protection of the user's torch.compile, converted or not."""
    compiler_of_attention: str = ""
    """The name of our compile step, if its graphs hold the attention kernel in this host."""


class Refusal(Enum):
    """Why a subject does not run. Each host words it in its own terms."""

    HOST_CACHE = auto()
    HOST_SPLIT = auto()
    OTHER_FORECASTER = auto()


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What runs, apart from Accelerate's own choices."""

    optimizations: Mapping[str, OptimizationConfig]
    """By subject, in the order in which the run applies them."""
    grants_ranks: bool
    """Whether ranks were requested, and may be used."""
    refusals: Mapping[str, Refusal]
    left_to_others: Mapping[str, str]
    """The subjects that Accelerate must leave alone, each with the name of who decides on it."""
    converted_compile: CompileSettings | None
    """The settings of the user's torch.compile, if the host must take it off the model."""
    overrules_compile: bool
    """Whether nothing need give way to the user's torch.compile any more."""
    overrules_host_compiler: bool
    """Whether nothing need give way to the host's own compiler any more."""


class UserAttention(NamedTuple):
    """The attention kernel that the user has chosen. Its name is empty if they have chosen none."""

    name: str = ""
    suits_sparse: bool = False
    """Whether it is the kernel that sparse attention uses anyway."""


@dataclass(frozen=True, kw_only=True)
class UserSetup:
    """What the user has set up outside Blockstride. Each function may look at every module.

    Those that return a string return the thing's name, or an empty string if there is none.
    """

    other_cache: Callable[[], str] = lambda: ""
    is_compiled: Callable[[], bool] = lambda: False
    weight_allocation: Callable[[], str] = lambda: ""
    """Finds an assignment of the weights to devices, which ranks would not follow."""
    host_compiler: Callable[[], str] = lambda: ""
    attention: Callable[[], UserAttention] = UserAttention


def resolve(requests: Mapping[str, Request], facts: HostFacts) -> Decision:
    """Return what runs, given the request on each subject. Accelerate is not among the requests."""
    # A graph of the whole model would hold our hooks, so the user's torch.compile is turned into
    # ours, which compiles block by block. It can stay beside what remains outside the model.
    inside_model = [
        subject for subject, request in requests.items() if not request.stays_outside_model
    ]
    always_overrules = facts.any_request_overrules_compile and bool(requests)
    converted_compile = facts.convertible_compile() if inside_model or always_overrules else None

    candidates = dict(requests)
    if converted_compile:
        compilation = OptimizationConfig(Compilation, converted_compile)
        candidates.setdefault(COMPILE, Request("torch.compile", compilation))

    optimizations = {}
    refusals = {}
    for subject, request in candidates.items():
        refusal = _refusal(subject, request, facts)
        if refusal:
            refusals[subject] = refusal
        elif request.optimization:
            optimizations[subject] = request.optimization
    if not facts.host_split:  # Every run may work in chunks, which then act only if they must.
        optimizations[CHUNKS] = OptimizationConfig(Chunks, None)

    return Decision(
        optimizations=optimizations,
        grants_ranks=PARALLEL in requests and PARALLEL not in refusals,
        refusals=refusals,
        left_to_others=_left_to_others(requests, facts, compiles=COMPILE in optimizations),
        converted_compile=converted_compile,
        overrules_compile=always_overrules or converted_compile is not None,
        # A backend only swaps the attention kernel, which leaves the host's compiler at work.
        overrules_host_compiler=any(subject != BACKEND for subject in inside_model),
    )


def _refusal(subject: str, request: Request, facts: HostFacts) -> Refusal | None:
    if facts.host_cache and subject == CACHE:
        return Refusal.HOST_CACHE
    if facts.other_forecaster and request.stays_outside_model:
        return Refusal.OTHER_FORECASTER
    # The host's split runs copies of the model, which our hooks and our ranks don't reach.
    if facts.host_split and not request.stays_outside_model and subject != BACKEND:
        return Refusal.HOST_SPLIT
    return None


def _left_to_others(
    requests: Mapping[str, Request], facts: HostFacts, compiles: bool
) -> dict[str, str]:
    """Return who decides on each subject in Accelerate's place. A refused request counts too."""
    owners = {subject: request.title for subject, request in requests.items()}
    if compiles and facts.compiler_of_attention:  # a kernel's trial can't be compiled
        owners.setdefault(BACKEND, facts.compiler_of_attention)
    if facts.host_cache or facts.other_forecaster:
        owners[CACHE] = facts.host_cache or facts.other_forecaster
    if facts.host_split:
        owners |= dict.fromkeys((PARALLEL, FAST_ATTENTION, BACKEND), facts.host_split)
    return owners


def in_the_way(subject: str, setup: UserSetup, decision: Decision) -> str:
    """Return what would not stay as the user set it beside this subject, or an empty string."""
    if subject == CACHE:  # It stays outside the model, so nothing else there matters.
        return setup.other_cache()
    if not decision.overrules_compile and setup.is_compiled():
        return "torch.compile"
    if subject == PARALLEL:
        return setup.weight_allocation()
    if not decision.overrules_host_compiler:
        host_compiler = setup.host_compiler()
        if host_compiler:
            return host_compiler
    if subject not in (BACKEND, FAST_ATTENTION):
        return ""
    attention = setup.attention()
    if subject == FAST_ATTENTION and attention.suits_sparse:
        return ""
    return attention.name


def uses_ranks_outright(setup: UserSetup, decision: Decision, are_started: bool) -> bool:
    """Return whether ranks are used without weighing their gain against the cost of their start.

    That holds for requested ranks, and for those that `are_started` with the program, as by
    torchrun, unless the user's setup is in their way.
    """
    if decision.grants_ranks:
        return True
    return are_started and not in_the_way(PARALLEL, setup, decision)
