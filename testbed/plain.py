"""The smallest possible host, for a transformer and a decoder that need nothing but torch."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..core.base.model_call import CallLabel
from ..core.base.notices import Notice
from ..core.base.plan_format import SamplingSetup
from ..core.base.shards import Span, shares
from ..core.comm import cards
from ..core.comm.layout import Layout
from ..core.comm.mesh import Members, ModelGroup
from ..core.comm.parallel_config import ParallelConfig
from ..core.models.block_hooks import BlockHook
from ..core.optimizations.block_cache.optimization import BlockCache
from ..core.optimizations.block_cache.settings import BlockSettings
from ..core.optimizations.fast_attention.plan import DEFAULT_WINDOW, FULL, WINDOW, AttentionPlan
from ..core.optimizations.fast_attention.settings import FastAttentionSettings
from ..core.optimizations.fast_attention.windowed import FastAttention
from ..core.parallel.tensor import TensorParallelHooks
from ..core.parallel.vae_bands import ROW_AXIS, RowBandMode
from ..core.parallel.weight_shares import WeightShare, cut_layer, keep_only_share
from ..core.runtime.adapter import Adapter, ForwardPass, PreparedCall
from ..core.runtime.host import Host, HostCall
from ..core.runtime.optimization import PARALLEL, OptimizationConfig
from ..core.runtime.placement import Placement
from ..core.runtime.workload import Workload
from ..core.session.run import Run
from ..core.workers.pool import Pool
from ..core.workers.rank import Rank
from ..core.workers.worker import Worker, members
from .plain_model import FAMILY, Block, Routing, Transformer

_AMPLE_MEMORY_GB = 1e3
_MAX_DEGREE = 8
_LATENT_HEIGHT = 37  # a prime, so that no number of ranks divides it evenly


@dataclass(frozen=True)
class Case:
    """A model and how to sample it. The default is tiny, and its sizes don't divide evenly."""

    dtype: torch.dtype = torch.bfloat16
    depth: int = 8
    heads: int = 9
    head_width: int = 16
    hidden: int = 512
    grid: tuple[int, ...] = (5, 9, 11)
    steps: int = 4
    degrees: dict[str, int] = field(default_factory=dict)
    cache: BlockSettings | None = None
    windows: str = ""
    """Where Fast Attention stores, if it is on. It then takes every step but the first."""
    still: bool = False
    """Whether every step has the same input, on which PipeFusion's bands are exact."""


@dataclass(frozen=True)
class Result:
    """The last step's output, and what sampling took."""

    output: Any
    seconds: float
    spared: float
    """The sum of skipped blocks, calls in bands and the share of attention that was saved."""
    sent: int
    """The bytes that ranks exchanged."""


def _transformer(case: Case, device: torch.device | str) -> Transformer:
    torch.manual_seed(0)
    block = Block(case.heads, case.heads * case.head_width, case.hidden)
    return Transformer(block.to(device, case.dtype), case.depth)


class PlainAdapter(Adapter):
    """Makes the model and its inputs from a fixed seed, so that no process need send them.

    A payload is a sigma, and whether the whole output is wanted or only its first token.
    """

    def __init__(self, case: Case, share: WeightShare | None, rank: Rank | torch.device) -> None:
        device = rank.device if isinstance(rank, Rank) else rank
        self.model = _transformer(case, device)
        self.share = share
        # The noise, the picture and the positions, each [1, tokens, width]
        inputs = torch.randn(3, 1, math.prod(case.grid), case.heads * case.head_width)
        self._inputs = inputs.to(device, case.dtype)
        if share:
            keep_only_share(self.model, share, cut_layer)
            self.exchanges = TensorParallelHooks(self.model, share.slices)

    def work(self, payload: tuple[float, bool], model_group: ModelGroup) -> PreparedCall:
        sigma, wants_whole_output = payload
        noise, picture, positions = self._inputs

        def call_model(x: Tensor) -> Any:
            output = self.model(x, positions)
            return output if wants_whole_output else output[:, :1]

        return PreparedCall(call_model, (picture.lerp(noise, sigma),), {}, _attention_hooks)


def _attention_hooks(stack: ExitStack, forward_pass: ForwardPass) -> list[BlockHook]:
    if forward_pass.sharding or forward_pass.attention:
        return [Routing(forward_pass.sharding, forward_pass.attention)]
    return []


class PlainWorkload(Workload):
    """One sample and one conditioning, on evenly spaced sigmas."""

    spec = FAMILY
    why_no_spec = ""
    flow = True
    guided = False
    batch = 1
    conditionings = 1
    at_once = 1

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.model = _transformer(case, "meta")
        self.device = device
        self.dtype = case.dtype
        self.setup = SamplingSetup("plain", "euler", torch.linspace(1, 0, case.steps + 1).tolist())
        self.fingerprint = case.grid

    def grid(self) -> tuple[int, ...]:
        return self.case.grid

    def tokens(self) -> list[float]:
        return [math.prod(self.case.grid)]

    def sigma_at(self, share: float) -> float:
        return 1 - share


class PlainHost(Host):
    """Implements only what every host must."""

    def __init__(self, workload: PlainWorkload, pool: Pool) -> None:
        super().__init__(workload)
        self._case = workload.case
        self.pool = pool
        self.poll = _never_cancel

    def fit(self, config: ParallelConfig) -> tuple[Layout, list[Notice]]:
        return config.fit(cards.gpus())

    def why_not_tensor(self) -> str:
        return ""

    def local_adapter(self) -> Adapter:
        return PlainAdapter(self._case, None, self.workload.device)

    def send(
        self, workers: Sequence[Worker], placement: Placement, begin: Callable[..., None]
    ) -> None:
        jobs = {
            worker: (begin, partial(PlainAdapter, self._case, share))
            for worker, share in zip(workers, placement.shares, strict=True)
        }
        self.pool.call(jobs, self.poll)

    def cut(self, call: HostCall, span: Span) -> Any:
        raise ValueError("A plain case has one sample.")

    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        return outputs[0]


def _never_cancel() -> None:
    """Poll for nothing, since only Ctrl-C cancels."""


def _optimization_configs(case: Case, setup: SamplingSetup) -> list[OptimizationConfig]:
    configs = []
    if case.cache:
        configs.append(OptimizationConfig(BlockCache, case.cache))
    if case.windows:
        plan_rows = [FULL * case.depth] + [WINDOW * case.depth] * (case.steps - 1)
        plan = AttentionPlan(setup, case.grid, DEFAULT_WINDOW, plan_rows)
        settings = FastAttentionSettings(plan, _AMPLE_MEMORY_GB, case.windows)
        configs.append(OptimizationConfig(FastAttention, settings))
    return configs


def _sample(case: Case, pool: Pool, devices: tuple[str, ...]) -> Result:
    workload = PlainWorkload(case, cards.local_device(devices[0]))
    step_sigmas = workload.setup.sigmas[:-1]
    config = None
    if case.degrees:
        config = ParallelConfig(devices, warmup_steps=1, **cast(Any, case.degrees))
    run = Run(PlainHost(workload, pool), _optimization_configs(case, workload.setup), config)

    with closing(run), torch.inference_mode():
        run.prepare()
        cards.synchronize(workload.device)
        start = time.perf_counter()
        for sigma in step_sigmas:
            is_last_step = sigma == step_sigmas[-1]
            payload = (1 if case.still else sigma, is_last_step)
            (output,) = run.call([HostCall(payload, CallLabel(sigma, grid=case.grid))])
            cards.synchronize(workload.device)  # as a sampler's step would
        seconds = time.perf_counter() - start
        figures: dict[str, Any] = {}
        for name in (*run.optimizations, PARALLEL):
            figures |= run.summary(name).figures

    spared = sum(figures.get(name, 0) for name in ("skipped_blocks", "calls_in_bands", "saved"))
    return Result(output.cpu(), seconds, spared, figures.get("exchanged_bytes", 0))


def _decode(rank: Rank, dtype: torch.dtype, group_members: Members) -> Tensor:
    """Return this rank's band of a small decoder's output, `[1, 3, frames, rows, columns]`."""
    torch.manual_seed(0)
    decoder = nn.Sequential(
        nn.Conv3d(4, 32, 3, padding=1),
        nn.GroupNorm(8, 32),
        nn.SiLU(),
        nn.Upsample(scale_factor=(1, 2, 2)),
        nn.Conv3d(32, 3, 3, padding=1),
    ).to(rank.device, dtype)
    # The ramp gives each band other statistics, so that a norm over one band alone would show.
    ramp = torch.linspace(-2, 2, _LATENT_HEIGHT)[:, None]
    latent = (torch.randn(1, 4, 3, _LATENT_HEIGHT, 24) + ramp).to(rank.device, dtype)
    if len(group_members) == 1:
        return cast(Tensor, decoder(latent))
    band_heights = shares(latent.shape[ROW_AXIS], len(group_members))
    with RowBandMode(rank.group(group_members), band_heights):
        return cast(Tensor, decoder(latent.split(band_heights, ROW_AXIS)[rank.number]))


class Ranks:
    """A pool with one rank on each device, for sampling and decoding."""

    def __init__(self, devices: tuple[str, ...]) -> None:
        self._devices = devices
        self._pool = Pool(lambda: (cards.__name__, None))
        self._workers = self._pool.start(devices)

    def sample(self, case: Case) -> Result:
        """Sample a case. With no degrees it runs in this process, on a rank's share of threads."""
        threads = torch.get_num_threads()
        threads_of_a_rank = max(threads // len(self._devices), 1)
        torch.set_num_threads(threads if case.degrees else threads_of_a_rank)
        try:
            return _sample(case, self._pool, self._devices)
        finally:
            torch.set_num_threads(threads)

    def decode(self, dtype: torch.dtype, ranks: int) -> Tensor:
        """Decode a fixed latent in bands on so many ranks, and return the whole picture."""
        workers = self._workers[:ranks]
        self._pool.join(workers, [workers], _never_cancel)
        jobs = dict.fromkeys(workers, (_decode, dtype, members(workers)))
        return torch.cat(self._pool.call(jobs, _never_cancel), ROW_AXIS)

    def close(self) -> None:
        self._pool.close()


def layouts(count: int) -> list[dict[str, int]]:
    """Return the degrees of some exact layouts that so many ranks can run."""
    degree = min(count, _MAX_DEGREE)
    all_degrees = [{axis: degree} for axis in ("ulysses", "ring", "tensor", "pipeline")]
    if count >= 4:
        all_degrees += [{"ulysses": 2, "ring": 2}, {"tensor": 2, "pipeline": 2}]
    return all_degrees
