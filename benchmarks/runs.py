"""Kinds of run that users really queue, beyond a stock sampler on a plain model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .subjects import Subject, shifted  # isort: skip  (it sets ComfyUI's flags)

import torch
from comfy.k_diffusion.sampling import sample_euler
from comfy.model_patcher import ModelPatcher
from comfy.samplers import KSAMPLER
from comfy_extras.nodes_apg import APG
from comfy_extras.nodes_cfg import CFGZeroStar
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT
from torch import Tensor

from ..hosts.comfy.tuning.runs import SamplerInputs
from ..hosts.comfy.tuning.schedules import scheduled, thinned


@dataclass(frozen=True)
class Run:
    """Everything that a sampling run needs. The functions below turn one kind into another."""

    model: ModelPatcher
    job: SamplerInputs
    slices: Sequence[Tensor]
    """The sigmas of each sampler, which continues the one before."""
    seed: int

    def with_fewer_steps(self, times: float) -> "Run":
        return replace(
            self,
            slices=[thinned(part, max(1, round((len(part) - 1) / times))) for part in self.slices],
        )


def usual(
    subject: Subject, seed: int, steps: int, cfg: float, sampler: str, scheduler: str = "normal"
) -> Run:
    """Return a run of a stock sampler on the model's usual sigmas."""
    if subject.name == "ddpm":
        sigmas = scheduled(subject.model, sampler, scheduler, steps, 1.0)
    else:
        sigmas = torch.tensor(shifted(subject.name, steps))
    return Run(subject.model, subject.job(seed, cfg, sampler), [sigmas], seed)


def renamed(run: Run) -> Run:
    """Wrap Euler as a pack does that adds detail, by telling the model a lower sigma in the middle
    of the run.
    """
    sigmas = run.slices[0]

    def sample_with_detail(model: Any, x: Tensor, schedule: Tensor, **options: Any) -> Any:
        def lowered(x: Tensor, sigma: Tensor, **extras: Any) -> Any:
            is_midway = sigmas[len(sigmas) * 4 // 5] < sigma[0] < sigmas[len(sigmas) // 5]
            return model(x, sigma * 0.99 if is_midway else sigma, **extras)

        return sample_euler(lowered, x, schedule, **options)

    return replace(run, job=replace(run.job, sampler=KSAMPLER(sample_with_detail)))


def in_two(run: Run) -> Run:
    """Give each half of the steps its own sampler, as Wan 2.2 does for its two experts."""
    (sigmas,) = run.slices
    half = len(sigmas) // 2
    return replace(run, slices=[sigmas[: half + 1], sigmas[half:]])


def _on_a_picture(run: Run, **latent_entries: Tensor) -> Run:
    """Start the run from a finished picture, instead of an empty latent."""
    (picture,) = run.job.run(run.model, thinned(run.slices[0], 6), run.seed + 1)
    return replace(run, job=replace(run.job, latent={"samples": picture, **latent_entries}))


def second_pass(run: Run) -> Run:
    """Take only the last quarter of the steps, from a finished picture."""
    (sigmas,) = run.slices
    return replace(_on_a_picture(run), slices=[sigmas[len(sigmas) * 3 // 4 :]])


def masked(run: Run) -> Run:
    """Inpaint a rectangle of a finished picture."""
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 3:13, 6:] = 1
    return _on_a_picture(run, noise_mask=mask)


def going_back_up(run: Run) -> Run:
    """Repeat the middle third of the sigmas, as a restart sampler does."""
    (sigmas,) = run.slices
    third = len(sigmas) // 3
    return replace(run, slices=[torch.cat([sigmas[: 2 * third], sigmas[third:]])])


def zeroed_at_first(run: Run) -> Run:
    """Apply CFG-Zero*, whose first steps leave the latent as it is."""

    def skip_first_steps(args: dict[str, Any]) -> Any:
        sigmas = args["model_options"]["transformer_options"]["sample_sigmas"]
        return args["input"] if args["sigma"][0] > sigmas[len(sigmas) // 10] else args["denoised"]

    (model,) = CFGZeroStar.execute(run.model).args
    model.set_model_sampler_post_cfg_function(skip_first_steps)
    return replace(run, model=model)


def guided_in_an_interval(run: Run) -> Run:
    """Apply CFG only within an interval of sigmas."""

    def guide(args: dict[str, Any]) -> Any:
        scale = args["cond_scale"] if 0.6 < args["sigma"][0] < 0.93 else 1
        return args["uncond"] + scale * (args["cond"] - args["uncond"])

    model = run.model.clone()
    model.set_model_sampler_cfg_function(guide)
    return replace(run, model=model)


def with_momentum(run: Run) -> Run:
    """Apply adaptive projected guidance, which carries momentum from step to step."""
    return replace(run, model=APG.execute(run.model, 1.0, 5.0, -0.5).args[0])


def skipping_layers(run: Run) -> Run:
    """Apply skip-layer guidance, which adds a model call that leaves out a block."""
    return replace(
        run, model=SkipLayerGuidanceDiT.execute(run.model, 2.0, 0.1, 0.5, "1", "").args[0]
    )


def in_looped_windows(run: Run) -> Run:
    """Sample in context windows over the picture's rows, since these models make no clips."""
    settings = {
        "context_length": 12,
        "context_overlap": 4,
        "context_stride": 1,
        "closed_loop": True,
        "dim": run.job.latent["samples"].ndim - 2,
        "context_schedule": "looped_uniform",
        "fuse_method": "pyramid",
        "freenoise": False,
    }
    return replace(run, model=ContextWindowsManualNode.execute(run.model, **settings).args[0])


KINDS: dict[str, Callable[[Run], Run]] = {
    "plain": lambda run: run,
    "renamed": renamed,
    "two": in_two,
    "second": second_pass,
    "masked": masked,
    "up": going_back_up,
    "zero": zeroed_at_first,
    "interval": guided_in_an_interval,
    "momentum": with_momentum,
    "slg": skipping_layers,
    "windows": in_looped_windows,
}
