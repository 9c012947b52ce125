"""A text encoder whose blocks are spread over ranks.

Each rank runs ComfyUI's whole encoding, with its share of the weights.
"""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from torch import nn

from ....core.base.errors import CannotSend
from ....core.base.notices import Notice
from ....core.comm.layout import Layout
from ....core.comm.mesh import Members
from ....core.comm.parallel_config import ParallelConfig
from ....core.models.block_hooks import wrapped
from ....core.models.encoders import encoder_spec
from ....core.models.spec import ModelSpec, Part
from ....core.parallel.pipeline import run_and_broadcast
from ....core.patches.rng import result_without_noise, with_rng
from ....core.policy.layouts import encoder_layout
from ....core.workers.rank import Rank
from ....core.workers.worker import Worker, members
from ..models.cut_weights import shares_of, why_not_tensor
from ..models.spec_lookup import name_of
from ..models.specs import TEXT_BLOCKS
from ..ranks import machine, model_jobs, pool
from ..ranks.model_jobs import Hooks
from ..ranks.model_lifecycle import hand_over, loaded_on_ranks
from ..ranks.pool import POOL, poll
from ..ranks.send_model import Resident
from ..report import OWN_PROCESS, Reporter

Tokens: TypeAlias = Any
"""What `CLIP.tokenize` returns, whose form depends on the encoder."""
Encode = Callable[[CLIP], Any]
"""Makes the caller's call on the given CLIP, and returns the conditioning."""


@dataclass(frozen=True)
class Settings:
    """What the Parallel Text Encoder node was asked for."""

    config: ParallelConfig
    smallest_gb: float
    reporter: Reporter


class _Outcome(NamedTuple):
    """A conditioning, and what to report of its encoding."""

    result: Any
    summary: str
    figures: dict[str, Any]


def on_ranks(clip: CLIP, settings: Settings) -> CLIP:
    """Return a copy of a CLIP that encodes on ranks, or the CLIP itself if it can't."""
    if type(clip) not in (CLIP, ParallelCLIP):
        text = f"Blockstride can't move this kind ({type(clip).__name__}) to ranks."
        settings.reporter.stayed(Notice("text_encoder_kind_unsupported", text))
        return clip
    with suppress(CannotSend):  # each encoding finds that again, and says so
        encoder_spec(clip.patcher.model, _parts_of, settings.smallest_gb)
        pool.start_early(settings.config)
    return _make_parallel(copy.copy(clip), settings)


def _make_parallel(clip: CLIP, settings: Settings) -> CLIP:
    clip.__class__ = ParallelCLIP
    clip.blockstride = settings
    return clip


def _parts_of(block: nn.Module) -> Sequence[Part] | None:
    return TEXT_BLOCKS.get(name_of(block))


class ParallelCLIP(CLIP):  # type: ignore[misc]
    """A CLIP that encodes on ranks, or in ComfyUI's own process with a notice."""

    blockstride: Settings

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        return _make_parallel(super().clone(*args, **kwargs), self.blockstride)

    def encode_from_tokens(self, tokens: Tokens, *args: Any, **kwargs: Any) -> Any:
        def encode(clip: CLIP) -> Any:
            return clip.encode_from_tokens(tokens, *args, **kwargs)

        return self._encode_and_report(tokens, encode)

    def encode_from_tokens_scheduled(self, tokens: Tokens, *args: Any, **kwargs: Any) -> Any:
        def encode(clip: CLIP) -> Any:
            return clip.encode_from_tokens_scheduled(tokens, *args, **kwargs)

        return self._encode_and_report(tokens, encode)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        notice = Notice("text_generated_on_host", f"Text is generated in {OWN_PROCESS}.")
        self.blockstride.reporter.stayed(notice)
        return super().generate(*args, **kwargs)

    def _encode_and_report(self, tokens: Tokens, encode: Encode) -> Any:
        settings = self.blockstride
        start = time.perf_counter()
        stock_clip = copy.copy(self)
        stock_clip.__class__ = CLIP
        layout, notices = pool.fit(settings.config)

        outcome = None
        try:
            if len(layout.devices) > 1:
                spec = encoder_spec(self.patcher.model, _parts_of, settings.smallest_gb)
                layout = self._choose_layout(layout, spec, notices)
                outcome = _encode_on_ranks(layout, spec, stock_clip, tokens, encode)
        except CannotSend as error:
            text = f"The text encoder ran in {OWN_PROCESS}, because {error}."
            notices.append(Notice("text_encoder_cannot_be_sent", text))
        if outcome is None:
            outcome = _Outcome(encode(stock_clip), "one process", {"devices": []})

        seconds = time.perf_counter() - start
        settings.reporter.say(outcome.summary, notices, outcome.figures, seconds)
        return outcome.result

    def _choose_layout(self, layout: Layout, spec: ModelSpec, notices: list[Notice]) -> Layout:
        """Return the encoder's layout, and add a notice if its blocks can't be sliced."""
        reason = why_not_tensor(self.patcher, spec)
        if reason:
            text = f"It was split by layers, which saves memory and no time, because {reason}."
            notices.append(Notice("text_encoder_split_by_layers", text))
        return encoder_layout(layout, len(spec.blocks(self.patcher.model)), sliceable=not reason)


def _encode_on_ranks(
    layout: Layout, spec: ModelSpec, clip: CLIP, tokens: Tokens, encode: Encode
) -> _Outcome:
    """Send the encoder's shares, and run ComfyUI's encoding here on a proxy for them."""
    patcher = clip.patcher
    estimate_memory = getattr(clip.cond_stage_model, "memory_estimation_function", None)
    activation_bytes = estimate_memory(tokens, device=patcher.load_device) if estimate_memory else 0
    hand_over(patcher, layout.devices)
    weight_budgets = [usable - activation_bytes for usable in machine.usable_memory(layout.devices)]
    weight_shares = shares_of(patcher, spec, layout, weight_budgets)
    workers = POOL.start(layout.devices, poll)

    proxy_clip = copy.copy(clip)
    with loaded_on_ranks(patcher, workers, activation_bytes, True, shares=weight_shares) as key:
        proxy = _EncoderProxy(patcher, workers)
        proxy_clip.cond_stage_model = proxy
        proxy_clip.patcher = proxy
        proxy_clip.load_model = lambda tokens: None
        result = encode(proxy_clip)

    figures = {
        "devices": list(layout.devices),
        "tensor": layout.tensor,
        "pipeline": layout.pipeline,
        "model_bytes": patcher.model_size(),
        "weight_bytes": [worker.usage[key] for worker in workers],
    }
    return _Outcome(result, f"{layout} over {POOL.transport(layout.devices)}", figures)


class _EncoderProxy:
    """Stands in for a CLIP's model and for its patcher, as far as encoding uses them."""

    def __init__(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> None:
        self.load_device = patcher.load_device
        self.forced_hooks = patcher.forced_hooks
        self._patcher = patcher
        self._workers = workers
        self._hooks = patcher.forced_hooks
        self._clip_options: list[dict[str, Any]] = []

    def patch_hooks(self, hooks: Any) -> None:
        self._hooks = hooks

    def reset_clip_options(self) -> None:
        self._clip_options = []

    def set_clip_options(self, options: dict[str, Any]) -> None:
        self._clip_options.append(options)

    def encode_token_weights(self, tokens: Tokens) -> Any:
        key = Resident.of(self._patcher).key
        hooks = Hooks.of(self._patcher, self._hooks)
        job = (_encode, key, members(self._workers), hooks, self._clip_options, tokens)
        jobs: Any = dict.fromkeys(self._workers, (with_rng, {}, *job))
        answers = POOL.call(jobs, poll, model_management.intermediate_device())
        result = result_without_noise(answers[0])
        if isinstance(result, CannotSend):
            raise result
        return result


def _encode(
    rank: Rank,
    key: int,
    group_members: Members,
    hooks: Hooks | None,
    clip_options: Sequence[Mapping[str, Any]],
    tokens: Tokens,
) -> Any:
    """Encode on a rank. Only the first rank returns the result.

    All ranks meet a `CannotSend` at the same block, so it is returned, and the ranks live on.
    """
    rank_model = rank.kept[key]
    group = rank.group(group_members)
    rank_model.exchanges.group = group
    model = rank_model.patcher.model
    model_jobs.ensure_loaded(rank_model, hooks)
    model.reset_clip_options()
    for options in clip_options:
        model.set_clip_options(options)

    # When the encoder is split by layers, each block's path maps to the rank that holds it.
    owners = rank_model.share.owners
    next_owners = [*list(owners.values())[1:], None]
    with ExitStack() as stack:
        for (path, owner), next_owner in zip(owners.items(), next_owners, strict=False):
            ends_stage = owner != next_owner
            relay = partial(run_and_broadcast, group, owner, ends_stage)
            stack.enter_context(wrapped(model.get_submodule(path), relay))
        for module in model.modules():
            if _parts_of(module):
                stack.enter_context(wrapped(module, _refuse_generating))
        try:
            result = model.encode_token_weights(tokens)
        except CannotSend as refusal:
            return refusal
    return result if group.rank == 0 else None


def _refuse_generating(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a block, unless it is given the keys of earlier tokens."""
    if kwargs.get("past_key_value") is not None:
        raise CannotSend("it generates tokens while it encodes")
    return forward(*args, **kwargs)
