"""A transformer and a decoder in plain torch, and the jobs that run them on ranks. Neither host is needed."""

import copy
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.attention.fast import FastAttention
from ..core.attention.orders import POSITIVE, Orders
from ..core.attention.plan import FULL, USUAL_WINDOW, WINDOW
from ..core.attention.routes import Kernel, Route, Router, Sparing
from ..core.blocks.family import Family, Part, Stage, along
from ..core.blocks.seam import Call, wrapped
from ..core.cache.inspected import new_cache
from ..core.cache.ledger import Ledger
from ..core.cache.settings import BlockSettings
from ..core.parallel import cards
from ..core.parallel.layout import Layout
from ..core.parallel.mesh import PIPELINES, Team, groups_of
from ..core.parallel.pipefusion import Turns
from ..core.parallel.rows import shares
from ..core.parallel.tensor import Exchanges
from ..core.parallel.vae_bands import ROW_AXIS, Bands
from ..core.parallel.weight_shares import cut_layer, keep_only, shared_out, size_of
from ..core.run.engine import Engine, Work, votings
from ..core.workers.pool import Pool
from ..core.workers.rank import Members, Rank
from ..core.workers.worker import members

_PARTS = Part("attention", ("q", "k", "v"), ("o",), ("heads",)), Part("mlp", ("0",), ("2",))
_STAGE = Stage("blocks", {"x": ("img",)}, "x", {"place": along(1)}, attention={"attention": "heads"}, parts=_PARTS)
FAMILY = Family("plain", ("img",), [_STAGE])


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


class Attention(nn.Module):
    attend = staticmethod(_attend)

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads, (self.q, self.k, self.v, self.o) = heads, (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Any:
        q, k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.q, self.k, self.v))
        return self.o(self.attend(6 * q, k, v).flatten(2))  # sharp, so that a wrong key shows


class Block(nn.Module):
    def __init__(self, heads: int, width: int, hidden: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(heads, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor, place: Tensor) -> Any:
        x = x + self.attention(self.norm(x) + place)
        return x + self.mlp(self.norm(x))


class Transformer(nn.Module):
    def __init__(self, block: Block, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(depth))

    def forward(self, x: Tensor, place: Tensor) -> Tensor:
        result = x
        for block in self.blocks:
            result = block(result, place)
        return result - x


class _Routing(Router):
    def install(self, stack: ExitStack, call: Call, name: str, route: Route) -> Call:
        def attend(stock: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
            result = route(q, k, v, None, Kernel(stock, like_torchs=True))
            return stock(q, k, v) if result is None else result

        stack.enter_context(wrapped(call.block.get_submodule(name), attend, "attend"))
        return call


@dataclass(frozen=True)
class Run:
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
    spared: int
    """Skipped blocks, calls in bands and pairs of a query and a key that were saved."""
    sent: int


def _sample(rank: Rank, run: Run, team: Team) -> Result:
    torch.manual_seed(0)
    width, layout, sent = run.heads * run.head_width, team.layout, rank.sent
    model = Transformer(Block(run.heads, width, run.hidden).to(rank.device, run.dtype), run.depth)
    noise, picture, place = torch.randn(3, 1, math.prod(run.grid), width).to(rank.device, run.dtype)
    share = None
    if layout.size("pipeline", "tensor") > 1:
        share = shared_out(model, size_of(model), FAMILY, layout, cards.rooms(layout.devices))[rank.number]
        keep_only(model, share, cut_layer)
    cache, attention = new_cache(run.cache, FAMILY, model) if run.cache else None, FastAttention()
    engine = Engine(model, FAMILY, cache, share, Exchanges(model, share.slices) if share else None)
    sigmas = torch.linspace(1, 0, run.steps + 1).tolist()
    ledger, turns = Ledger(run.cache, sigmas) if run.cache else None, Turns(sigmas, 1)
    orders = Orders([FULL * run.depth] + [WINDOW * run.depth] * (run.steps - 1), USUAL_WINDOW, sigmas, 1e12, 1, False)

    def inside(sigma: float, stack: ExitStack, mesh: Any, family: Any, sharding: Any, bands: int) -> list[Any]:
        if not run.windows:
            return [_Routing(sharding)] if sharding else []
        attention.begin(order := orders.issue(POSITIVE, 0, 0, sigma, run.grid, 1, run.windows == "ram"), bands)
        return [_Routing(sharding, Sparing(attention, order, FAMILY, model))]

    _wait_for_all(rank, team.members)
    start, spared = time.perf_counter(), 0
    for sigma in sigmas[:-1]:
        ticket = ledger.issue(0, 0, sigma) if ledger else None
        fusing = turns.issue(0, sigma) if layout.bands > 1 else None
        work = Work(model, (picture.lerp(noise, 1 if run.still else sigma), place), {}, partial(inside, sigma))
        done = engine.evaluate(rank, work, team, votings({0: ticket}, {0: [(team, 1.0)]})[0][0], fusing)
        if ticket and done.outcome:
            ticket.outcome, spared = done.outcome, spared + done.outcome.blocks_skipped
        spared += done.in_bands
        _wait_for_all(rank, team.members)  # as a sampler's step would
    return Result(done.output, time.perf_counter() - start, spared + attention.work["saved"], rank.sent - sent)


def _wait_for_all(rank: Rank, team: Members) -> None:
    cards.wait_for(rank.device)
    if len(team) > 1:
        rank.group(team).stack(torch.zeros(1, device=rank.device)).tolist()


def _decode(rank: Rank, dtype: torch.dtype, team: Members) -> Tensor:
    torch.manual_seed(0)
    layers = nn.Conv3d(4, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU(), nn.Upsample(scale_factor=(1, 2, 2))
    decoder = nn.Sequential(*layers, nn.Conv3d(32, 3, 3, padding=1)).to(rank.device, dtype)
    latent = (torch.randn(1, 4, 3, 37, 24) + torch.linspace(-2, 2, 37)[:, None]).to(rank.device, dtype)
    if len(team) == 1:
        return cast(Tensor, decoder(latent))
    counts = shares(latent.shape[ROW_AXIS], len(team))
    with Bands(rank.group(team), counts):
        return cast(Tensor, decoder(latent.split(counts, ROW_AXIS)[rank.number]))


def _never() -> None:
    """Only Ctrl-C cancels."""


class Ranks:
    def __init__(self, devices: tuple[str, ...]) -> None:
        self._devices, self._pool = devices, Pool(lambda: (cards.__name__, None))
        self._workers = self._pool.start(devices)

    def sample(self, run: Run) -> Result:
        """With no degrees, it is the first rank alone."""
        layout = Layout(self._devices).with_degrees(**run.degrees)
        some = self._workers[: layout.size()]
        self._pool.join(self._workers, [*groups_of(layout, some), some], _never, groups_of(layout, some, PIPELINES))
        results = self._pool.call(dict.fromkeys(some, (_sample, run, Team(layout, members(some)))), _never)
        answer: Result = next(result for result in results if result.output is not None)
        return replace(answer, sent=sum(result.sent for result in results))

    def decode(self, dtype: torch.dtype, ranks: int) -> Tensor:
        self._pool.join(some := self._workers[:ranks], [some], _never)
        return torch.cat(self._pool.call(dict.fromkeys(some, (_decode, dtype, members(some))), _never), ROW_AXIS)

    def close(self) -> None:
        self._pool.close()


def layouts(count: int) -> list[dict[str, int]]:
    """The exact ones on so many ranks."""
    mixed = [{"ulysses": 2, "ring": 2}, {"tensor": 2, "pipeline": 2}] if count >= 4 else []
    return [{axis: min(count, 8)} for axis in ("ulysses", "ring", "tensor", "pipeline")] + mixed
