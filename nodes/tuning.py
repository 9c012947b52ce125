"""The nodes that make and load plans."""

import time
from typing import TYPE_CHECKING, Any

from comfy import samplers
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io, ui
from torch import Tensor

from ..core.base.notices import Notice, Report
from ..core.base.plan_format import MAX_STEPS
from ..core.optimizations.fast_attention.plan import DEFAULT_WINDOW
from ..core.optimizations.fast_attention.settings import FastAttentionSettings
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.tuning import plan_files
from ..hosts.comfy.tuning.schedules import scheduled, thinned
from .common import ADVANCED_MENU, MAX_SEED, memory_input, speedup_input

if TYPE_CHECKING:
    from ..core.optimizations.fast_attention.plan import AttentionPlan
    from ..core.optimizations.step_cache.plan import CachePlan
    from ..hosts.comfy.tuning.runs import Conditioning, SamplerInputs, SigmasFor

_PLAN_TOOLTIP = "Link it to the plan input of Apply Auto Cache or Apply Fast Attention."


def _sampler_inputs(*own_inputs: io.Input) -> list[io.Input]:
    """Return the inputs of a sampler, with the node's own between the links and the widgets."""
    as_on_the_sampler = {
        "optional": True,
        "tooltip": "Set it as on the sampler that will use the plan.",
    }
    return [
        io.Model.Input("model", tooltip="With the LoRAs and patches that the sampler gets."),
        io.Conditioning.Input("positive", tooltip="A prompt that is typical of yours."),
        io.Latent.Input("latent_image", tooltip="The sampler's latent."),
        io.Conditioning.Input(
            "negative", optional=True, tooltip="It may be left out at a cfg of 1."
        ),
        io.Sampler.Input(
            "sampler", optional=True, tooltip="If it is linked, sampler_name is unused."
        ),
        io.Sigmas.Input(
            "sigmas", optional=True, tooltip="They replace steps, scheduler and denoise."
        ),
        *own_inputs,
        io.Int.Input("steps", default=20, min=1, max=MAX_STEPS, **as_on_the_sampler),
        io.Float.Input(
            "cfg", default=1.0, min=0.0, max=100.0, step=0.05, round=0.01, **as_on_the_sampler
        ),
        io.Combo.Input(
            "sampler_name", options=samplers.KSampler.SAMPLERS, default="euler", **as_on_the_sampler
        ),
        io.Combo.Input(
            "scheduler", options=samplers.KSampler.SCHEDULERS, default="simple", **as_on_the_sampler
        ),
        io.String.Input(
            "save_as",
            default="",
            optional=True,
            tooltip=(
                "A name for Load Plan. The file goes to user/blockstride/plans. Empty saves none."
            ),
        ),
        io.Float.Input(
            "denoise", default=1.0, min=0.0, max=1.0, step=0.01, advanced=True, **as_on_the_sampler
        ),
        io.Boolean.Input(
            "add_noise",
            default=True,
            optional=True,
            advanced=True,
            tooltip="Switch off for a sampler that continues a noisy latent.",
        ),
        io.Int.Input(
            "first_seed",
            default=0,
            min=0,
            max=MAX_SEED,
            optional=True,
            advanced=True,
            tooltip="The runs use this seed and those after it.",
        ),
    ]


def _read_sampler_inputs(
    model: ModelPatcher,
    positive: "Conditioning",
    latent_image: dict[str, Any],
    negative: "Conditioning | None" = None,
    sampler: samplers.Sampler | None = None,
    sigmas: Tensor | None = None,
    steps: int = 20,
    cfg: float = 1.0,
    sampler_name: str = "euler",
    scheduler: str = "simple",
    denoise: float = 1.0,
    add_noise: bool = True,
) -> tuple["SamplerInputs", "SigmasFor"]:
    """Return what to sample with, and a function that gives the schedule for any
    number of steps.
    """
    from ..hosts.comfy.tuning.runs import SamplerInputs

    if negative is None and cfg != 1:
        raise ValueError(f"cfg is {cfg:g}, which needs a negative. Connect one, or set cfg to 1.")

    def sigmas_for(count: int | None) -> Tensor:
        if sigmas is None:
            return scheduled(model, sampler_name, scheduler, count or steps, denoise)
        return thinned(sigmas, count) if count else sigmas

    negative = positive if negative is None else negative
    sampler = sampler or samplers.sampler_object(sampler_name)
    return SamplerInputs(positive, negative, latent_image, cfg, sampler, add_noise), sigmas_for


def _name_to_save_as(typed: str) -> str:
    """Check the name before any run is made. An empty one saves nothing."""
    return plan_files.checked(typed) if typed.strip() else ""


def _save_and_report(
    plan: "CachePlan | AttentionPlan", name: str, report: Report, reporter: Reporter, start: float
) -> dict[str, Any]:
    """Save the plan if it has a name, and return the entry for the history."""
    notices = list(report.notices)
    file = ""
    try:
        file = plan_files.save(name, plan) if name else ""
    except OSError as error:  # the runs took long, and the plan is still an output
        text = f"The plan could not be saved ({error.strerror}). Copy it from this node's output."
        notices.append(Notice("plan_not_saved", text))
    summary = f"{report.summary}, saved as {file}" if file else report.summary
    figures = report.figures | {"plan": plan.to_json(), "file": file}
    return reporter.say(summary, notices, figures, time.perf_counter() - start)


class TuneCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        floor = io.Float.Input(
            "psnr_floor",
            default=0.0,
            min=0.0,
            max=100.0,
            step=0.5,
            optional=True,
            tooltip=(
                "Above 0, finds the fastest plan whose latent keeps this many dB, and ignores "
                "speedup."
            ),
        )
        tooltip = "Seeds to tune on. One more scores the plan."
        seeds = io.Int.Input(
            "seeds", default=2, min=1, max=32, optional=True, advanced=True, tooltip=tooltip
        )
        return io.Schema(
            node_id="BlockstrideTuneCache",
            display_name="Tune Cache",
            category=ADVANCED_MENU,
            description=(
                "Runs your model, prompts and sampler to find the steps that Auto Cache should "
                "compute."
            ),
            is_output_node=True,
            inputs=[*_sampler_inputs(speedup_input(), floor), seeds],
            outputs=[
                io.String.Output(display_name="plan", tooltip=_PLAN_TOOLTIP),
                io.Image.Output(display_name="curve", tooltip="A chart of quality against speed."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        speedup: float = 2.0,
        psnr_floor: float = 0.0,
        save_as: str = "",
        first_seed: int = 0,
        seeds: int = 2,
        **sampling: Any,
    ) -> io.NodeOutput:
        from ..core.base.chart import as_image, line_chart
        from ..core.optimizations.step_cache.tuner import Tuner
        from ..hosts.comfy.sampling.workload import is_flow, setup_of
        from ..hosts.comfy.tuning.runs import TuningRuns

        start = time.perf_counter()
        name = _name_to_save_as(save_as)
        inputs, sigmas_for = _read_sampler_inputs(model, **sampling)
        setup = setup_of(model, inputs.sampler, sigmas_for(None))
        runs = TuningRuns(model, inputs, sigmas_for, first_seed)
        chosen, curve, notices = Tuner(runs, setup, is_flow(model), seeds).tune(speedup, psnr_floor)
        plan = chosen.plan

        lines = {
            "tuned plan": [(point.plan.speedup, point.psnr) for point in curve],
            "fewer steps": [(point.plan.speedup, point.fewer_steps) for point in curve],
        }
        title = f"{setup.model}, {setup.sampler}, {setup.steps} steps"
        axes = "times fewer model calls", "PSNR of the latent, dB"
        picture = as_image(line_chart(title, axes, lines, (plan.speedup, chosen.psnr)))

        summary = (
            f"{plan.speedup:.2f}x at {chosen.psnr:.1f} dB, where fewer steps give "
            f"{chosen.fewer_steps:.1f} dB"
        )
        figures = {"speedup": plan.speedup, "psnr": chosen.psnr, "curve": lines}
        reporter = Reporter("Tune Cache", cls.hidden.unique_id)
        entry = _save_and_report(
            plan, name, Report(summary, list(notices), figures), reporter, start
        )
        shown = ui.PreviewImage(picture).as_dict() | {"blockstride": [entry]}
        return io.NodeOutput(plan.to_json(), picture, ui=shown)


class CalibrateAttention(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        targets = [
            io.Float.Input(
                "threshold",
                default=0.1,
                min=0.0,
                max=2.0,
                step=0.005,
                round=0.001,
                optional=True,
                tooltip="The relative error that a block's attention may have. Higher is faster.",
            ),
            io.Float.Input(
                "saving",
                default=0.0,
                min=0.0,
                max=0.95,
                step=0.05,
                round=0.01,
                optional=True,
                tooltip="Above 0, finds the threshold that saves this share of the attention work.",
            ),
        ]
        advanced = [
            io.Float.Input(
                "window",
                default=DEFAULT_WINDOW,
                min=0.01,
                max=0.5,
                step=0.005,
                round=0.001,
                optional=True,
                advanced=True,
                tooltip="The share of the picture's tokens that a window holds.",
            ),
            io.Boolean.Input(
                "share_branches",
                default=True,
                optional=True,
                advanced=True,
                tooltip=(
                    "Lets the negative use the positive's attention. Switch off to keep Parallel "
                    "Config's cfg."
                ),
            ),
        ]
        return io.Schema(
            node_id="BlockstrideCalibrateAttention",
            display_name="Calibrate Attention",
            category=ADVANCED_MENU,
            description=(
                "Runs your model and prompts three times, to plan which attention Fast Attention "
                "may spare."
            ),
            is_output_node=True,
            inputs=[*_sampler_inputs(*targets), *advanced, memory_input()],
            outputs=[io.String.Output(display_name="plan", tooltip=_PLAN_TOOLTIP)],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        threshold: float = 0.1,
        saving: float = 0.0,
        save_as: str = "",
        first_seed: int = 0,
        window: float = DEFAULT_WINDOW,
        share_branches: bool = True,
        memory_gb: float = FastAttentionSettings.memory_gb,
        **sampling: Any,
    ) -> io.NodeOutput:
        from ..hosts.comfy.tuning.calibrating import calibrate

        start = time.perf_counter()
        name = _name_to_save_as(save_as)
        inputs, sigmas_for = _read_sampler_inputs(model, **sampling)
        result = calibrate(
            model,
            inputs,
            sigmas_for(None),
            seed=first_seed,
            window=window,
            threshold=threshold,
            saving=saving,
            share_branches=share_branches,
            memory_gb=memory_gb,
        )
        summary = (
            f"threshold {result.threshold:.3f} saves {result.saved:.0%} of the self-attention at "
            f"{result.psnr:.1f} dB"
        )
        figures = {"threshold": result.threshold, "saved": result.saved, "psnr": result.psnr}
        report = Report(summary, result.notices, figures)
        reporter = Reporter("Calibrate Attention", cls.hidden.unique_id)
        entry = _save_and_report(result.plan, name, report, reporter, start)
        return io.NodeOutput(result.plan.to_json(), ui={"blockstride": [entry]})


class LoadCachePlan(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideLoadCachePlan",
            display_name="Load Plan",
            category=ADVANCED_MENU,
            description=(
                "Reads a plan that Tune Cache or Calibrate Attention saved in "
                "user/blockstride/plans."
            ),
            inputs=[
                io.Combo.Input(
                    "name", options=plan_files.names(), tooltip="The name that it was saved as."
                )
            ],
            outputs=[io.String.Output(display_name="plan", tooltip=_PLAN_TOOLTIP)],
        )

    @classmethod
    def validate_inputs(cls, name: object) -> bool | str:
        """Replace ComfyUI's check against the list, which would refuse another case or a missing
        ending.
        """
        try:
            return name is None or bool(plan_files.load(str(name)))
        except (ValueError, OSError) as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, name: object) -> str:
        return plan_files.load(str(name)).to_json()

    @classmethod
    def execute(cls, name: object) -> io.NodeOutput:
        return io.NodeOutput(plan_files.load(str(name)).to_json())
