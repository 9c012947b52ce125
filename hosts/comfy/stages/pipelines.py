"""Loads and runs diffusers pipelines in ComfyUI. diffusers is imported only when that happens."""

import importlib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import folder_paths
import torch
from comfy import model_management
from comfy.utils import ProgressBar

from ....core.base.notices import Notice
from ....core.comm.parallel_config import ParallelConfig
from ..ranks.pool import POOL, poll
from .pipeline_checks import INDEX_FILE, check_folder

DTYPES = ("auto", "bfloat16", "float16", "float32")
OFFLOADS = ("model", "sequential")

_MAX_FOLDER_DEPTH = 3
_MAX_ECHOED_NAME = 120
_MAX_ECHOED_CAUSE = 300


def folders() -> dict[str, Path]:
    """Return the folders under `models/diffusers` that hold a pipeline, by name."""
    by_name = {}
    # Of two folders with one name, the one on ComfyUI's earlier search path wins.
    for search_path in reversed(folder_paths.get_folder_paths("diffusers")):
        base = Path(search_path)
        for depth in range(1, _MAX_FOLDER_DEPTH + 1):
            for index in base.glob("*/" * depth + INDEX_FILE):
                by_name[index.parent.relative_to(base).as_posix()] = index.parent
    return by_name


def folder_of(name: str) -> Path:
    """Return the folder of a pipeline. The name is only looked up, and never made into a path."""
    wanted = name.strip(" \t\r\n\ufeff").replace("\\", "/").strip("/")
    by_name = folders()
    if wanted in by_name:
        return by_name[wanted]
    for folder_name, folder in by_name.items():
        if folder_name.casefold() == wanted.casefold():
            return folder
    raise ValueError(
        f"There is no pipeline {name[:_MAX_ECHOED_NAME]!r} in models/diffusers. "
        "Copy its folder there."
    )


def _import_diffusers() -> ModuleType:
    """Return the diffusers package, or raise an error that says what to install."""
    try:
        diffusers = importlib.import_module("diffusers")
        diffusers.DiffusionPipeline  # noqa: B018  (it imports lazily, and so fails only here)
    except Exception as error:
        first_line = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        cause = first_line[:_MAX_ECHOED_CAUSE]
        raise RuntimeError(
            f"This node needs diffusers, which can't be imported ({cause}). "
            "Install diffusers and accelerate."
        ) from error
    return diffusers


def _torch_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if model_management.should_use_bf16(device) else torch.float16


def load(name: str, dtype: str, offload: str) -> Any:
    """Return a pipeline. On a GPU it is always offloaded, as ComfyUI can't take its memory back."""
    folder = folder_of(name)
    diffusers = _import_diffusers()
    device = model_management.get_torch_device()
    check_folder(folder, diffusers)
    pipe = diffusers.DiffusionPipeline.from_pretrained(
        str(folder),
        torch_dtype=_torch_dtype(dtype, device),
        use_safetensors=True,
        local_files_only=True,
        trust_remote_code=False,
    )
    pipe.set_progress_bar_config(disable=True)
    if device.type != "cpu":
        enable_offload = getattr(pipe, f"enable_{offload}_cpu_offload")
        enable_offload(device=device)
    return pipe


@dataclass(frozen=True)
class PipelineInputs:
    """What the node asks of a pipeline. A size or a guidance of 0 leaves it to the pipeline."""

    prompt: str
    negative: str = ""
    seed: int = 0
    steps: int = 20
    guidance: float = 0.0
    width: int = 0
    height: int = 0
    frames: int = 0
    batch_size: int = 1

    def as_arguments(self, parameters: Collection[str]) -> tuple[dict[str, Any], list[Notice]]:
        """Return the arguments for a pipeline with these parameters, and a notice if some lack."""
        arguments: dict[str, Any] = {
            "prompt": self.prompt,
            "num_inference_steps": self.steps,
            "output_type": "pt",
            "return_dict": False,
            "generator": torch.Generator().manual_seed(self.seed),
        }
        unsupported = []
        for input_name, parameter, value in self._optional_inputs(parameters):
            if not value:
                continue
            if parameter in parameters:
                arguments[parameter] = value
            else:
                unsupported.append(input_name)

        notices: list[Notice] = []
        if unsupported:
            text = f"This pipeline takes no {' or '.join(unsupported)}."
            notices.append(Notice("pipeline_lacks_input", text))
        return arguments, notices

    def _optional_inputs(self, parameters: Collection[str]) -> list[tuple[str, str, Any]]:
        """Return each optional input's name, the pipeline's name for it, and its value."""
        negative = self.negative.strip()
        has_true_cfg = negative and "true_cfg_scale" in parameters
        guidance_name = "true_cfg_scale" if has_true_cfg else "guidance_scale"
        frames_name = "video_length" if "video_length" in parameters else "num_frames"
        batch_name = next((name for name in parameters if name.endswith("_per_prompt")), "")
        return [
            ("negative", "negative_prompt", negative),
            ("guidance", guidance_name, self.guidance),
            ("frames", frames_name, self.frames),
            ("batch_size", batch_name, self.batch_size if self.batch_size > 1 else None),
            ("width", "width", self.width),
            ("height", "height", self.height),
        ]


class PipelineResult(NamedTuple):
    """What one call of a pipeline gave."""

    images: torch.Tensor
    """All pictures or frames, as `[count, height, width, channels]`."""
    reports: dict[str, Any]
    """The library's report of each part."""
    notices: list[Notice]


def run(
    pipe: Any, inputs: PipelineInputs, cache: Mapping[str, float], config: ParallelConfig | None
) -> PipelineResult:
    """Call a pipeline with these settings for `enable_cache`, on ranks if there is a `config`."""
    _import_diffusers()
    from ...diffusers import api
    from ...diffusers.class_hooks import around_steps

    arguments, notices = inputs.as_arguments(inspect.signature(pipe.__call__).parameters)
    progress_bar = ProgressBar(inputs.steps)
    _configure(pipe, cache, config)
    steps_done = 0

    def step_with_progress(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal steps_done
        poll()
        steps_done = min(steps_done + 1, inputs.steps)
        progress_bar.update_absolute(steps_done)
        return step(*args, **kwargs)

    if model_management.get_torch_device().type != "cpu":
        model_management.unload_all_models()
    try:
        with around_steps(pipe.scheduler, step_with_progress):
            output = torch.as_tensor(pipe(**arguments)[0])  # [batch, (frames,) channels, h, w]
    except BaseException:
        pipe.maybe_free_model_hooks()
        raise
    images = output.flatten(0, -4).movedim(1, -1).float().cpu()
    return PipelineResult(images, api.report(pipe), notices)


def _configure(pipe: Any, cache: Mapping[str, Any], config: ParallelConfig | None) -> None:
    """Replace the last run's settings. The ranks are ComfyUI's, and keep the model."""
    from ...diffusers import api
    from ...diffusers.configure import change_setting, enable_ranks
    from ...diffusers.parallel_settings import ParallelSettings
    from ...diffusers.ranks import Ranks

    change_setting(pipe, "cache", None)
    if cache:
        api.enable_cache(pipe, **cache)
    if config:
        enable_ranks(
            pipe, ParallelSettings(Ranks(config, POOL, poll), text_encoder=True, vae="auto")
        )
    else:
        change_setting(pipe, "parallel", None)
