"""The nodes that make and load plans."""

import time
from typing import Any

import numpy as np
import torch
from comfy import samplers
from comfy_api.latest import io, ui

from ..core.cache.plan import MAX_STEPS
from ..core.cache.tuner import Tuner
from ..core.chart import chart
from ..hosts.comfy import plan_files
from ..hosts.comfy.auto_run import is_flow, setup_of
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.tuning import Job, Runs, scheduled, thinned
from .cache import speedup_input


class TuneCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideTuneCache",
            display_name="Tune Cache",
            category="Blockstride",
            description="Runs your model, prompts and sampler to find the steps that Auto Cache should compute.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model"),
                io.Conditioning.Input("positive"),
                io.Latent.Input("latent_image"),
                io.Conditioning.Input("negative", optional=True),
                io.Sampler.Input("sampler", optional=True, tooltip="Goes before sampler_name."),
                io.Sigmas.Input("sigmas", optional=True, tooltip="Goes before steps, scheduler and denoise."),
                speedup_input(),
                io.Float.Input(
                    "psnr_floor", default=0.0, min=0.0, max=100.0, step=0.5, optional=True,
                    tooltip="Above 0, finds the fastest plan whose latent keeps this many dB, and ignores speedup.",
                ),
                io.Int.Input("steps", default=20, min=1, max=MAX_STEPS, optional=True),
                io.Float.Input("cfg", default=1.0, min=0.0, max=100.0, step=0.1, round=0.01, optional=True),
                io.Combo.Input("sampler_name", options=samplers.KSampler.SAMPLERS, default="euler", optional=True),
                io.Combo.Input("scheduler", options=samplers.KSampler.SCHEDULERS, default="simple", optional=True),
                io.String.Input(
                    "save_as", default="", optional=True,
                    tooltip="A name for Load Cache Plan. The file goes to user/blockstride/plans. Empty saves none.",
                ),
                io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, optional=True, advanced=True),
                io.Boolean.Input(
                    "add_noise", default=True, optional=True, advanced=True,
                    tooltip="Switch off for a sampler that continues a noisy latent.",
                ),
                io.Int.Input("first_seed", default=0, min=0, max=2**64 - 1, optional=True, advanced=True),
                io.Int.Input(
                    "seeds", default=2, min=1, max=32, optional=True, advanced=True,
                    tooltip="Seeds to tune on. One more scores the plan.",
                ),
            ],
            outputs=[io.String.Output(display_name="plan"), io.Image.Output(display_name="curve")],
            hidden=[io.Hidden.unique_id],
        )  # fmt: skip

    @classmethod
    def execute(
        cls, model: Any, positive: Any, latent_image: Any, negative: Any = None, sampler: Any = None,
        sigmas: Any = None, speedup: float = 2.0, psnr_floor: float = 0.0, steps: int = 20, cfg: float = 1.0,
        sampler_name: str = "euler", scheduler: str = "simple", save_as: str = "", denoise: float = 1.0,
        add_noise: bool = True, first_seed: int = 0, seeds: int = 2,
    ) -> io.NodeOutput:  # fmt: skip
        start, name = time.perf_counter(), plan_files.checked(save_as) if save_as.strip() else ""
        if negative is None and cfg != 1:
            raise ValueError(f"cfg is {cfg:g}, which needs a negative. Connect one, or set cfg to 1.")

        def schedule(count: int | None) -> Any:
            if sigmas is None:
                return scheduled(model, sampler_name, scheduler, count or steps, denoise)
            return thinned(sigmas, count) if count else sigmas

        sampler = sampler or samplers.sampler_object(sampler_name)
        job = Job(positive, positive if negative is None else negative, latent_image, cfg, sampler, add_noise)
        setup = setup_of(model, sampler, schedule(None))
        tuner = Tuner(Runs(model, job, schedule, first_seed), setup, is_flow(model), seeds)
        chosen, curve, notices = tuner.tune(speedup, psnr_floor)
        plan, saved = chosen.plan, ""
        try:
            saved = plan_files.save(name, plan) if name else ""
        except OSError as error:  # the runs took long, and the plan is still an output
            notices.append(f"The plan could not be saved ({error.strerror}). Copy it from this node's output.")

        lines = {"tuned plan": [(point.plan.speedup, point.psnr) for point in curve]}
        lines["fewer steps"] = [(point.plan.speedup, point.fewer_steps) for point in curve]
        title, ring = f"{setup.model}, {setup.sampler}, {setup.steps} steps", (plan.speedup, chosen.psnr)
        drawn = chart(title, ("times fewer model calls", "PSNR of the latent, dB"), lines, ring)
        picture = torch.from_numpy(np.array(drawn))[None] / 255
        line = f"{plan.speedup:.2f}x at {chosen.psnr:.1f} dB, where fewer steps give {chosen.fewer_steps:.1f} dB"
        figures = {"speedup": plan.speedup, "psnr": chosen.psnr, "plan": plan.to_json(), "file": saved, "curve": lines}
        entry = Reporter("Tune Cache", cls.hidden.unique_id).say(
            f"{line}, saved as {saved}" if saved else line, notices, figures, time.perf_counter() - start
        )
        return io.NodeOutput(plan.to_json(), picture, ui=ui.PreviewImage(picture).as_dict() | {"blockstride": [entry]})


class LoadCachePlan(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideLoadCachePlan",
            display_name="Load Cache Plan",
            category="Blockstride",
            description="Reads a plan that Tune Cache saved in user/blockstride/plans.",
            inputs=[io.Combo.Input("name", options=plan_files.names())],
            outputs=[io.String.Output(display_name="plan")],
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
