"""What `enable_parallel` was given, and the parts besides the denoiser that it puts on ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from diffusers import DiffusionPipeline

from ...core.base.notices import Report
from ...core.models.spec import ModelSpec
from .controlnet import ParallelControlNet
from .cp_plan import ContextParallelPlan
from .ranks import Ranks
from .stages import ParallelStage
from .text_encoder import ParallelTextEncoder
from .vae import ParallelVAE


@dataclass(frozen=True)
class ParallelSettings:
    """The ranks of a pipeline, and which of its parts use them."""

    ranks: Ranks
    record: ModelSpec | None = None
    """A model spec that the user has given as `plan`."""
    declared: ContextParallelPlan | None = None
    """A context-parallel plan in diffusers' format that the user has given as `plan`."""
    text_encoder: bool = False
    controlnet: bool = False
    vae: str = ""
    """The VAE's mode. If it is empty, the VAE stays in this process."""
    smallest_gb: float = 2.0
    """The size from which a text encoder goes to the ranks."""
    by_accelerate: bool = False
    """Whether only `accelerate` has set these ranks up, so that they are optional."""


def parallel_stages(
    pipeline: DiffusionPipeline,
    settings: ParallelSettings,
    add_report: Callable[[str, Report, float], None],
) -> Iterator[ParallelStage]:
    """Yield a stage for each text encoder, ControlNet and VAE that is to run on the ranks.

    Each calls `add_report` with its part's name, its report and the seconds that it took.
    """
    for name, part in pipeline.components.items():
        if part is None:
            continue
        reporter = partial(add_report, name)
        if name.startswith("text_encoder") and settings.text_encoder:
            yield ParallelTextEncoder(part, settings.ranks, reporter, settings.smallest_gb)
        elif name == "controlnet" and settings.controlnet:
            # A multi-ControlNet may list one net several times.
            for net in dict.fromkeys(getattr(part, "nets", [part])):
                yield ParallelControlNet(net, settings.ranks, reporter)
        elif name == "vae" and settings.vae:
            yield ParallelVAE(part, settings.ranks, reporter, settings.vae)
