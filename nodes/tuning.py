"""The nodes that make and load plans."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from comfy import samplers
from comfy_api.latest import io, ui

from ..core.base.plan_format import MAX_STEPS
from ..core.optimizations.fast_attention.plan import USUAL_WINDOW
from ..core.optimizations.fast_attention.scheduling import FastSettings
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.tuning import plan_files
from ..hosts.comfy.tuning.schedules import scheduled, thinned
from .cache import ADVANCED, speedup_input
from .steps import memory_input

if TYPE_CHECKING:
    from ..hosts.comfy.tuning.runs import Job

_PLAN_TIP = "Link it to the plan input of Apply Auto Cache or Apply Fast Attention."


def _inputs(*goals: Any) -> list[Any]:
    """Those of a sampler, around the node's own."""
    same = {"optional": True, "tooltip": "Set it as on the sampler that will use the plan."}
    return [
        io.Model.Input("model", tooltip="With the LoRAs and patches that the sampler gets."),
        io.Conditioning.Input("positive", tooltip="A prompt that is typical of yours."),
        io.Latent.Input("latent_image", tooltip="The sampler's latent."),
        io.Conditioning.Input("negative", optional=True, tooltip="It may be left out at a cfg of 1."),
        io.Sampler.Input("sampler", optional=True, tooltip="If it is linked, sampler_name is unused."),
        io.Sigmas.Input("sigmas", optional=True, tooltip="They replace steps, scheduler and denoise."),
        *goals,
        io.Int.Input("steps", default=20, min=1, max=MAX_STEPS, **same),
        io.Float.Input("cfg", default=1.0, min=0.0, max=100.0, step=0.1, round=0.01, **same),
        io.Combo.Input("sampler_name", options=samplers.KSampler.SAMPLERS, default="euler", **same),
        io.Combo.Input("scheduler", options=samplers.KSampler.SCHEDULERS, default="simple", **same),
        io.String.Input(
            "save_as", default="", optional=True,
            tooltip="A name for Load Plan. The file goes to user/blockstride/plans. Empty saves none.",
        ),
        io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, advanced=True, **same),
        io.Boolean.Input(
            "add_noise", default=True, optional=True, advanced=True,
            tooltip="Switch off for a sampler that continues a noisy latent.",
        ),
        io.Int.Input(
            "first_seed", default=0, min=0, max=2**64 - 1, optional=True, advanced=True,
            tooltip="The runs use this seed and those after it.",
        ),
    ]  # fmt: skip


def _sampling(
    model: Any, positive: Any, latent_image: Any, negative: Any = None, sampler: Any = None, sigmas: Any = None,
    steps: int = 20, cfg: float = 1.0, sampler_name: str = "euler", scheduler: str = "simple", denoise: float = 1.0,
    add_noise: bool = True,
) -> tuple["Job", Callable[[int | None], Any]]:  # fmt: skip
    """Also gives the schedule for so many steps, or for None the user's own."""
    from ..hosts.comfy.tuning.runs import Job

    if negative is None and cfg != 1:
        raise ValueError(f"cfg is {cfg:g}, which needs a negative. Connect one, or set cfg to 1.")

    def schedule(count: int | None) -> Any:
        if sigmas is None:
            return scheduled(model, sampler_name, scheduler, count or steps, denoise)
        return thinned(sigmas, count) if count else sigmas

    sampler = sampler or samplers.sampler_object(sampler_name)
    return Job(
        positive, positive if negative is None else negative, latent_image, cfg, sampler, add_noise
    ), schedule


def _saved(name: str, plan: Any, notices: list[str]) -> str:
    try:
        return plan_files.save(name, plan) if name else ""
    except OSError as error:  # the runs took long, and the plan is still an output
        notices.append(
            f"The plan could not be saved ({error.strerror}). Copy it from this node's output."
        )
        return ""


class TuneCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        floor = io.Float.Input(
            "psnr_floor", default=0.0, min=0.0, max=100.0, step=0.5, optional=True,
            tooltip="Above 0, finds the fastest plan whose latent keeps this many dB, and ignores speedup.",
        )  # fmt: skip
        tooltip = "Seeds to tune on. One more scores the plan."
        seeds = io.Int.Input(
            "seeds", default=2, min=1, max=32, optional=True, advanced=True, tooltip=tooltip
        )
        return io.Schema(
            node_id="BlockstrideTuneCache",
            display_name="Tune Cache",
            category=ADVANCED,
            description="Runs your model, prompts and sampler to find the steps that Auto Cache should compute.",
            is_output_node=True,
            inputs=[*_inputs(speedup_input(), floor), seeds],
            outputs=[
                io.String.Output(display_name="plan", tooltip=_PLAN_TIP),
                io.Image.Output(display_name="curve", tooltip="A chart of quality against speed."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls, model: Any, speedup: float = 2.0, psnr_floor: float = 0.0, save_as: str = "", first_seed: int = 0,
        seeds: int = 2, **sampling: Any,
    ) -> io.NodeOutput:  # fmt: skip
        from ..core.base.chart import as_image, chart
        from ..core.optimizations.step_cache.tuner import Tuner
        from ..hosts.comfy.sampling.workload import is_flow, setup_of
        from ..hosts.comfy.tuning.runs import Runs

        start, name = time.perf_counter(), plan_files.checked(save_as) if save_as.strip() else ""
        job, schedule = _sampling(model, **sampling)
        setup = setup_of(model, job.sampler, schedule(None))
        tuner = Tuner(Runs(model, job, schedule, first_seed), setup, is_flow(model), seeds)
        chosen, curve, notices = tuner.tune(speedup, psnr_floor)
        plan, saved = chosen.plan, _saved(name, chosen.plan, notices)

        lines = {"tuned plan": [(point.plan.speedup, point.psnr) for point in curve]}
        lines["fewer steps"] = [(point.plan.speedup, point.fewer_steps) for point in curve]
        title, ring = (
            f"{setup.model}, {setup.sampler}, {setup.steps} steps",
            (plan.speedup, chosen.psnr),
        )
        picture = as_image(
            chart(title, ("times fewer model calls", "PSNR of the latent, dB"), lines, ring)
        )
        line = f"{plan.speedup:.2f}x at {chosen.psnr:.1f} dB, where fewer steps give {chosen.fewer_steps:.1f} dB"
        figures = {
            "speedup": plan.speedup,
            "psnr": chosen.psnr,
            "plan": plan.to_json(),
            "file": saved,
            "curve": lines,
        }
        entry = Reporter("Tune Cache", cls.hidden.unique_id, panel=True).say(
            f"{line}, saved as {saved}" if saved else line,
            notices,
            figures,
            time.perf_counter() - start,
        )
        return io.NodeOutput(
            plan.to_json(),
            picture,
            ui=ui.PreviewImage(picture).as_dict() | {"blockstride": [entry]},
        )


class CalibrateAttention(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        goals = [
            io.Float.Input(
                "threshold", default=0.1, min=0.0, max=2.0, step=0.01, round=0.001, optional=True,
                tooltip="The relative error that a block's attention may have. Higher is faster.",
            ),
            io.Float.Input(
                "saving", default=0.0, min=0.0, max=0.95, step=0.05, round=0.01, optional=True,
                tooltip="Above 0, finds the threshold that saves this share of the attention work.",
            ),
        ]  # fmt: skip
        rare = [
            io.Float.Input(
                "window", default=USUAL_WINDOW, min=0.01, max=0.5, step=0.005, round=0.001, optional=True,
                advanced=True, tooltip="The share of the picture's tokens that a window holds.",
            ),
            io.Boolean.Input(
                "share_branches", default=True, optional=True, advanced=True,
                tooltip="Lets the negative use the positive's attention. Switch off to keep Parallel Config's cfg.",
            ),
        ]  # fmt: skip
        return io.Schema(
            node_id="BlockstrideCalibrateAttention",
            display_name="Calibrate Attention",
            category=ADVANCED,
            description="Runs your model and prompts three times, to plan which attention Fast Attention may spare.",
            is_output_node=True,
            inputs=[*_inputs(*goals), *rare, memory_input()],
            outputs=[io.String.Output(display_name="plan", tooltip=_PLAN_TIP)],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls, model: Any, threshold: float = 0.1, saving: float = 0.0, save_as: str = "", first_seed: int = 0,
        window: float = USUAL_WINDOW, share_branches: bool = True, memory_gb: float = FastSettings.memory_gb,
        **sampling: Any,
    ) -> io.NodeOutput:  # fmt: skip
        from ..hosts.comfy.tuning.calibrating import calibrate

        start, name = time.perf_counter(), plan_files.checked(save_as) if save_as.strip() else ""
        job, schedule = _sampling(model, **sampling)
        found = calibrate(
            model,
            job,
            schedule(None),
            first_seed,
            window,
            threshold,
            saving,
            share_branches,
            memory_gb,
        )
        plan, saved = found.plan.to_json(), _saved(name, found.plan, found.notices)
        line = f"threshold {found.threshold:.3f} saves {found.saved:.0%} of the self-attention at {found.psnr:.1f} dB"
        figures = {
            "threshold": found.threshold,
            "saved": found.saved,
            "psnr": found.psnr,
            "plan": plan,
            "file": saved,
        }
        entry = Reporter("Calibrate Attention", cls.hidden.unique_id).say(
            f"{line}, saved as {saved}" if saved else line,
            found.notices,
            figures,
            time.perf_counter() - start,
        )
        return io.NodeOutput(plan, ui={"blockstride": [entry]})


class LoadCachePlan(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideLoadCachePlan",
            display_name="Load Plan",
            category=ADVANCED,
            description="Reads a plan that Tune Cache or Calibrate Attention saved in user/blockstride/plans.",
            inputs=[
                io.Combo.Input(
                    "name", options=plan_files.names(), tooltip="The name that it was saved as."
                )
            ],
            outputs=[io.String.Output(display_name="plan", tooltip=_PLAN_TIP)],
        )

    @classmethod
    def validate_inputs(cls, name: Any) -> bool | str:
        """In place of the check against the list, which would refuse another case or a missing ending."""
        try:
            return name is None or bool(plan_files.load(str(name)))
        except (ValueError, OSError) as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, name: Any) -> str:
        return plan_files.load(str(name)).to_json()

    @classmethod
    def execute(cls, name: Any) -> io.NodeOutput:
        return io.NodeOutput(plan_files.load(str(name)).to_json())
