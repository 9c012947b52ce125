"""The least host that there can be, for a transformer and a decoder in plain torch. It needs nothing but torch."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..core.base.model_call import Label
from ..core.base.plan_format import Setup
from ..core.base.shards import Span, shares
from ..core.comm import cards
from ..core.comm.layout import Layout, ParallelConfig
from ..core.comm.mesh import Members, ModelGroup
from ..core.models.block_hooks import BlockHook
from ..core.optimizations.block_cache.optimization import BlockCache
from ..core.optimizations.block_cache.settings import BlockSettings
from ..core.optimizations.fast_attention.plan import FULL, USUAL_WINDOW, WINDOW, AttentionPlan
from ..core.optimizations.fast_attention.scheduling import FastSettings
from ..core.optimizations.fast_attention.windowed import FastAttention
from ..core.parallel.tensor import Exchanges
from ..core.parallel.vae_bands import ROW_AXIS, Bands
from ..core.parallel.weight_shares import Share, cut_layer, keep_only
from ..core.runtime.adapter import Adapter, ForwardPass, PreparedCall
from ..core.runtime.host import Host, HostCall
from ..core.runtime.optimization import PARALLEL, OptimizationConfig
from ..core.runtime.placement import Placement
from ..core.runtime.workload import Workload
from ..core.session.run import Run
from ..core.workers.pool import Pool
from ..core.workers.rank import Rank
from ..core.workers.worker import members
from .plain_model import FAMILY, Block, Routing, Transformer


@dataclass(frozen=True)
class Case:
    """By default a miniature, whose heads and tokens don't divide evenly."""

    dtype: torch.dtype = torch.bfloat16
    depth: int = 8
    heads: int = 9
    head_width: int = 16
    hidden: int = 512
    grid: tuple[int, ...] = 5, 9, 11
    steps: int = 4
    degrees: dict[str, int] = field(default_factory=dict)
    cache: BlockSettings | None = None
    windows: str = ""
    """Where Fast Attention stores, if it is on. It then takes every step but the first."""
    still: bool = False
    """Whether every step has the same input, on which bands are exact."""


@dataclass(frozen=True)
class Result:
    output: Any
    seconds: float
    spared: float
    """Skipped blocks, calls in bands and the share of attention that was saved."""
    sent: int


def _transformer(case: Case, device: Any) -> Transformer:
    torch.manual_seed(0)
    return Transformer(
        Block(case.heads, case.heads * case.head_width, case.hidden).to(device, case.dtype),
        case.depth,
    )


class PlainAdapter(Adapter):
    """A payload is a sigma, and whether the whole output is wanted. Each process makes the model and inputs itself."""

    def __init__(self, case: Case, share: Share | None, rank: Rank | torch.device) -> None:
        device = rank.device if isinstance(rank, Rank) else rank
        self.model, self.share = _transformer(case, device), share
        self._inputs = torch.randn(3, 1, math.prod(case.grid), case.heads * case.head_width).to(
            device, case.dtype
        )
        if share:
            keep_only(self.model, share, cut_layer)
            self.exchanges = Exchanges(self.model, share.slices)

    def work(self, payload: tuple[float, bool], model_group: ModelGroup) -> PreparedCall:
        (sigma, whole), (noise, picture, place) = payload, self._inputs

        def inside(stack: ExitStack, one: ForwardPass) -> list[BlockHook]:
            return [Routing(one.sharding, one.attention)] if one.sharding or one.attention else []

        return PreparedCall(
            lambda x: self.model(x, place)[:, : None if whole else 1],
            (picture.lerp(noise, sigma),),
            {},
            inside,
        )


class PlainWorkload(Workload):
    spec, why_no_spec, flow, guided = FAMILY, "", True, False
    batch = conditionings = at_once = 1

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.model, self.device, self.dtype = (
            case,
            _transformer(case, "meta"),
            device,
            case.dtype,
        )
        self.setup, self.fingerprint = (
            Setup("plain", "euler", torch.linspace(1, 0, case.steps + 1).tolist()),
            case.grid,
        )

    def grid(self) -> tuple[int, ...]:
        return self.case.grid

    def tokens(self) -> list[float]:
        return [math.prod(self.case.grid)]

    def sigma_at(self, share: float) -> float:
        return 1 - share


class PlainHost(Host):
    def __init__(self, workload: PlainWorkload, pool: Pool) -> None:
        super().__init__(workload)
        self._case, self.pool, self.poll = workload.case, pool, _never

    def fit(self, config: ParallelConfig) -> tuple[Layout, list[str]]:
        return config.fit(cards.gpus())

    def why_not_tensor(self) -> str:
        return ""

    def local_adapter(self) -> Adapter:
        return PlainAdapter(self._case, None, self.workload.device)

    def send(
        self, workers: Sequence[Any], placement: Placement, begin: Callable[..., None]
    ) -> None:
        adapters = (partial(PlainAdapter, self._case, share) for share in placement.shares)
        self.pool.call(
            {worker: (begin, one) for worker, one in zip(workers, adapters, strict=True)}, self.poll
        )

    def cut(self, call: HostCall, span: Span) -> Any:
        raise ValueError("A plain case has one sample.")

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        return outputs[0]


def _sample(case: Case, pool: Pool, devices: tuple[str, ...]) -> Result:
    workload = PlainWorkload(case, cards.own_device(devices[0]))
    optimization_configs, sigmas = (
        [OptimizationConfig(BlockCache, case.cache)] if case.cache else [],
        workload.setup.sigmas,
    )
    if case.windows:
        rows = [FULL * case.depth] + [WINDOW * case.depth] * (case.steps - 1)
        plan = AttentionPlan(workload.setup, case.grid, USUAL_WINDOW, rows)
        optimization_configs.append(
            OptimizationConfig(FastAttention, FastSettings(plan, 1e3, case.windows))
        )
    config = (
        ParallelConfig(devices, warmup_steps=1, **cast(Any, case.degrees)) if case.degrees else None
    )
    with (
        closing(Run(PlainHost(workload, pool), optimization_configs, config)) as run,
        torch.inference_mode(),
    ):
        run.begin()
        cards.wait_for(workload.device)
        start = time.perf_counter()
        for sigma in sigmas[:-1]:
            payload = 1 if case.still else sigma, sigma == sigmas[-2]
            (output,) = run.call([HostCall(payload, Label(sigma, grid=case.grid))])
            cards.wait_for(workload.device)  # as a sampler's step would
        seconds = time.perf_counter() - start
        figures = {
            key: value
            for name in (*run.optimizations, PARALLEL)
            for key, value in run.summary(name)[2].items()
        }
    spared = sum(figures.get(name, 0) for name in ("skipped_blocks", "calls_in_bands", "saved"))
    return Result(output.cpu(), seconds, spared, figures.get("exchanged_bytes", 0))


def _decode(rank: Rank, dtype: torch.dtype, model_group: Members) -> Tensor:
    torch.manual_seed(0)
    layers = (
        nn.Conv3d(4, 32, 3, padding=1),
        nn.GroupNorm(8, 32),
        nn.SiLU(),
        nn.Upsample(scale_factor=(1, 2, 2)),
    )
    decoder = nn.Sequential(*layers, nn.Conv3d(32, 3, 3, padding=1)).to(rank.device, dtype)
    latent = (torch.randn(1, 4, 3, 37, 24) + torch.linspace(-2, 2, 37)[:, None]).to(
        rank.device, dtype
    )
    if len(model_group) == 1:
        return cast(Tensor, decoder(latent))
    counts = shares(latent.shape[ROW_AXIS], len(model_group))
    with Bands(rank.group(model_group), counts):
        return cast(Tensor, decoder(latent.split(counts, ROW_AXIS)[rank.number]))


def _never() -> None:
    """Only Ctrl-C cancels."""


class Ranks:
    def __init__(self, devices: tuple[str, ...]) -> None:
        self._devices, self._pool = devices, Pool(lambda: (cards.__name__, None))
        self._workers = self._pool.start(devices)

    def sample(self, case: Case) -> Result:
        """With no degrees it runs in this process, on a rank's share of the threads."""
        threads = torch.get_num_threads()
        torch.set_num_threads(threads if case.degrees else max(threads // len(self._devices), 1))
        try:
            return _sample(case, self._pool, self._devices)
        finally:
            torch.set_num_threads(threads)

    def decode(self, dtype: torch.dtype, ranks: int) -> Tensor:
        self._pool.join(some := self._workers[:ranks], [some], _never)
        return torch.cat(
            self._pool.call(dict.fromkeys(some, (_decode, dtype, members(some))), _never), ROW_AXIS
        )

    def close(self) -> None:
        self._pool.close()


def layouts(count: int) -> list[dict[str, int]]:
    """The exact ones on so many ranks."""
    mixed = [{"ulysses": 2, "ring": 2}, {"tensor": 2, "pipeline": 2}] if count >= 4 else []
    return [{axis: min(count, 8)} for axis in ("ulysses", "ring", "tensor", "pipeline")] + mixed
