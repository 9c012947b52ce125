"""A text encoder whose blocks are spread over ranks. Each rank runs ComfyUI's whole encoding with its share."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from torch import nn

from ....core.base.errors import CannotSend
from ....core.comm.layout import Layout, ParallelConfig
from ....core.comm.mesh import Members
from ....core.models.block_hooks import wrapped
from ....core.models.encoders import encoder_spec
from ....core.models.spec import ModelSpec
from ....core.parallel.pipeline import relayed
from ....core.patches.rng import result_without_noise, with_rng
from ....core.policy.layouts import for_encoder
from ....core.workers.rank import Rank
from ....core.workers.worker import members
from ..models.cut_weights import shares_of, why_not_tensor
from ..models.spec_lookup import name_of
from ..models.specs import TEXT_BLOCKS
from ..ranks import machine, model_jobs, pool
from ..ranks.model_jobs import Hooks
from ..ranks.pool import POOL, poll
from ..ranks.send_model import Resident, hand_over, residing
from ..report import Reporter


@dataclass(frozen=True)
class Settings:
    config: ParallelConfig
    smallest_gb: float
    reporter: Reporter


def on_ranks(clip: Any, settings: Settings) -> Any:
    if type(clip) not in (CLIP, ParallelCLIP):
        settings.reporter.stayed(
            f"Blockstride can't move this kind ({type(clip).__name__}) to ranks."
        )
        return clip
    with suppress(CannotSend):  # each encoding finds that again, and says so
        encoder_spec(clip.patcher.model, _parts_of, settings.smallest_gb)
        pool.start_early(settings.config)
    return _parallel(copy.copy(clip), settings)


def _parallel(clip: Any, settings: Settings) -> Any:
    clip.__class__, clip.blockstride = ParallelCLIP, settings
    return clip


class ParallelCLIP(CLIP):  # type: ignore[misc]
    blockstride: Settings

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        return _parallel(super().clone(*args, **kwargs), self.blockstride)

    def encode_from_tokens(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        return self._spread(tokens, lambda clip: clip.encode_from_tokens(tokens, *args, **kwargs))

    def encode_from_tokens_scheduled(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        return self._spread(
            tokens, lambda clip: clip.encode_from_tokens_scheduled(tokens, *args, **kwargs)
        )

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self.blockstride.reporter.stayed("Text is generated in ComfyUI's own process.")
        return super().generate(*args, **kwargs)

    def _spread(self, tokens: Any, encode: Callable[[Any], Any]) -> Any:
        settings, start, plain = self.blockstride, time.perf_counter(), copy.copy(self)
        plain.__class__, (layout, notices) = CLIP, pool.fit(settings.config)
        result, line, figures = None, "one process", {"devices": list[str]()}
        try:
            if len(layout.devices) > 1:
                spec = encoder_spec(self.patcher.model, _parts_of, settings.smallest_gb)
                if why := why_not_tensor(self.patcher, spec):
                    notices.append(
                        f"It was split by layers, which saves memory and no time, because {why}."
                    )
                layout = for_encoder(layout, len(spec.blocks(self.patcher.model)), not why)
                result, figures = _encode_on(layout, spec, plain, tokens, encode)
                line = f"{layout} over {POOL.transport(layout.devices)}"
        except CannotSend as error:
            notices.append(f"The text encoder ran in ComfyUI's own process, because {error}.")
        result = encode(plain) if result is None else result
        settings.reporter.say(line, notices, figures, time.perf_counter() - start)
        return result


def _parts_of(block: nn.Module) -> Any:
    return TEXT_BLOCKS.get(name_of(block))


def _encode_on(
    layout: Layout, spec: ModelSpec, clip: CLIP, tokens: Any, encode: Callable[[Any], Any]
) -> Any:
    patcher, estimate = (
        clip.patcher,
        getattr(clip.cond_stage_model, "memory_estimation_function", None),
    )
    memory = estimate(tokens, device=patcher.load_device) if estimate else 0
    hand_over(patcher, layout.devices)
    shares = shares_of(
        patcher, spec, layout, [room - memory for room in machine.rooms(layout.devices)]
    )
    workers, front = POOL.start(layout.devices, poll), copy.copy(clip)
    with residing(patcher, workers, memory, True, shares=shares) as key:
        front.cond_stage_model = front.patcher = _Remote(patcher, workers)
        front.load_model = lambda tokens: None
        result = encode(front)
    figures = {
        "devices": list(layout.devices),
        "tensor": layout.tensor,
        "pipeline": layout.pipeline,
    }
    return result, figures | {
        "model_bytes": patcher.model_size(),
        "weight_bytes": [worker.usage[key] for worker in workers],
    }


class _Remote:
    """Stands in for a CLIP's model and for its patcher, as far as encoding uses them."""

    def __init__(self, patcher: ModelPatcher, workers: Sequence[Any]) -> None:
        self._patcher, self._workers = patcher, workers
        self.load_device, self.forced_hooks = patcher.load_device, patcher.forced_hooks
        self._hooks, self._options = patcher.forced_hooks, list[dict[str, Any]]()

    def patch_hooks(self, hooks: Any) -> None:
        self._hooks = hooks

    def reset_clip_options(self) -> None:
        self._options = []

    def set_clip_options(self, options: dict[str, Any]) -> None:
        self._options.append(options)

    def encode_token_weights(self, tokens: Any) -> Any:
        patcher = self._patcher
        job = (
            _encode,
            Resident.of(patcher).key,
            members(self._workers),
            Hooks.of(patcher, self._hooks),
        )
        jobs: Any = dict.fromkeys(self._workers, (with_rng, {}, *job, self._options, tokens))
        result = result_without_noise(
            POOL.call(jobs, poll, model_management.intermediate_device())[0]
        )
        if isinstance(result, CannotSend):
            raise result
        return result


def _encode(
    rank: Rank, key: int, model_group: Members, hooks: Hooks | None, options: Any, tokens: Any
) -> Any:
    """A rank's job. Every rank meets a refusal at the same block, so it is returned and the ranks live on."""
    kept, group = rank.kept[key], rank.group(model_group)
    model, owners, kept.exchanges.group = kept.patcher.model, kept.share.owners, group
    model_jobs.ready(kept, hooks)
    model.reset_clip_options()
    for one in options:
        model.set_clip_options(one)

    def no_generating(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("past_key_value") is not None:
            raise CannotSend("it generates tokens while it encodes")
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for (path, owner), (_, after) in pairwise([*owners.items(), ("", -1)]):
            stack.enter_context(
                wrapped(model.get_submodule(path), partial(relayed, group, owner, owner != after))
            )
        for block in (module for module in model.modules() if _parts_of(module)):
            stack.enter_context(wrapped(block, no_generating))
        try:
            result = model.encode_token_weights(tokens)
        except CannotSend as refusal:
            return refusal
    return None if group.rank else result
