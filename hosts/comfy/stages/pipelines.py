"""diffusers pipelines in ComfyUI. diffusers is imported only when one is loaded or run."""

import importlib
import inspect
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from comfy.utils import ProgressBar

from ....core.comm.layout import ParallelConfig
from ..ranks.pool import POOL, poll

DTYPES, OFFLOADS = ("auto", "bfloat16", "float16", "float32"), ("model", "sequential")
_INDEX, _MAX_BYTES, _DEPTH = "model_index.json", 1 << 24, 3
_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def folders() -> dict[str, Path]:
    """By name, those under `models/diffusers` that hold a pipeline."""
    bases = [Path(base) for base in reversed(folder_paths.get_folder_paths("diffusers"))]
    found = (
        (base, index)
        for base in bases
        for depth in range(1, _DEPTH + 1)
        for index in base.glob("*/" * depth + _INDEX)
    )
    return {index.parent.relative_to(base).as_posix(): index.parent for base, index in found}


def folder_of(name: str) -> Path:
    """The name is only looked up, and never made into a path."""
    wanted = name.strip(" \t\r\n\ufeff").replace("\\", "/").strip("/")
    alike = {own: path for own, path in folders().items() if own.casefold() == wanted.casefold()}
    if not alike:
        raise ValueError(
            f"There is no pipeline {name[:120]!r} in models/diffusers. Copy its folder there."
        )
    return alike.get(wanted) or next(iter(alike.values()))


def _json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) <= _MAX_BYTES and isinstance(found := json.loads(data), dict):
            return found
    except (ValueError, RecursionError):
        pass
    raise ValueError(
        f"{path.name} must be one JSON object of at most {_MAX_BYTES >> 20} MB. Download it again."
    )


def _check(folder: Path, diffusers: Any) -> None:
    """Only diffusers' and transformers' own classes load, and only from files inside the folder."""
    index, refusal = _json(folder / _INDEX), "Blockstride runs no code that comes with a model"
    if not (isinstance(kind := index.get("_class_name"), str) and hasattr(diffusers, kind)):
        raise ValueError(
            f"diffusers {diffusers.__version__} has no pipeline {str(kind)[:80]!r}. {refusal}."
        )
    for name, entry in index.items():
        if name.startswith("_") or not (
            isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
        ):
            continue
        known = entry[0] in ("diffusers", "transformers") or hasattr(diffusers.pipelines, entry[0])
        if not (_WORD.fullmatch(name) and _WORD.fullmatch(entry[0]) and known) or any(
            (folder / name).glob("*.py")
        ):
            raise ValueError(f"The pipeline's {name[:80]!r} needs code of its own. {refusal}.")
        for path in (folder / name).glob("*.index*.json"):
            if any(
                os.path.basename(str(file)) != file
                for file in _json(path).get("weight_map", {}).values()
            ):
                raise ValueError(f"{path.name} names weights outside its folder.")


def _diffusers() -> Any:
    try:
        diffusers = importlib.import_module("diffusers")
        diffusers.DiffusionPipeline  # noqa: B018  (it imports lazily)
        return diffusers
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300]
        raise RuntimeError(
            f"This node needs diffusers, which can't be imported ({cause}). Install diffusers and accelerate."
        ) from error


def load(name: str, dtype: str, offload: str) -> Any:
    """On a card it is always offloaded, since ComfyUI can't take a pipeline's memory back."""
    folder, diffusers, device = folder_of(name), _diffusers(), model_management.get_torch_device()
    _check(folder, diffusers)
    usual = torch.bfloat16 if model_management.should_use_bf16(device) else torch.float16
    chosen = (
        (torch.float32 if device.type == "cpu" else usual)
        if dtype == "auto"
        else getattr(torch, dtype)
    )
    safely = {"use_safetensors": True, "local_files_only": True, "trust_remote_code": False}
    pipe = diffusers.DiffusionPipeline.from_pretrained(str(folder), torch_dtype=chosen, **safely)
    pipe.set_progress_bar_config(disable=True)
    if device.type != "cpu":
        getattr(pipe, f"enable_{offload}_cpu_offload")(device=device)
    return pipe


@dataclass(frozen=True)
class Picture:
    """A size or a guidance of 0 leaves it to the pipeline."""

    prompt: str
    negative: str = ""
    seed: int = 0
    steps: int = 20
    guidance: float = 0.0
    width: int = 0
    height: int = 0
    frames: int = 0
    batch_size: int = 1

    def arguments(self, takes: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Under the names that a pipeline takes; and notices."""
        real = "true_cfg_scale" in takes and self.negative.strip()
        wanted = {
            "negative": (self.negative.strip(), "negative_prompt"),
            "guidance": (self.guidance, "true_cfg_scale" if real else "guidance_scale"),
            "frames": (self.frames, "video_length" if "video_length" in takes else "num_frames"),
            "batch_size": (
                self.batch_size * (self.batch_size > 1),
                next((n for n in takes if n.endswith("_per_prompt")), ""),
            ),
            "width": (self.width, "width"),
            "height": (self.height, "height"),
        }
        found = {name: value for value, name in wanted.values() if value and name in takes}
        lacking = [own for own, (value, name) in wanted.items() if value and name not in takes]
        found |= {
            "prompt": self.prompt,
            "num_inference_steps": self.steps,
            "output_type": "pt",
            "return_dict": False,
        }
        notices = [f"This pipeline takes no {' or '.join(lacking)}."] * bool(lacking)
        return found | {"generator": torch.Generator().manual_seed(self.seed)}, notices


def run(
    pipe: Any, picture: Picture, cache: Mapping[str, float], config: ParallelConfig | None
) -> tuple[torch.Tensor, dict[str, Any], list[str]]:
    """The pictures or frames, the library's report, and notices. The ranks are ComfyUI's, and keep the model."""
    _diffusers()
    from ...diffusers import api
    from ...diffusers.clock import around_steps
    from ...diffusers.ranks import Ranks
    from ...diffusers.session import Parallel

    (arguments, notices), bar, done = (
        picture.arguments(inspect.signature(pipe.__call__).parameters),
        ProgressBar(picture.steps),
        0,
    )
    api.change(pipe, "cache", None)
    if cache:
        api.enable_cache(pipe, **cache)  # type: ignore[arg-type]
    if config:
        api.spread(pipe, Parallel(Ranks(config, POOL, poll), text_encoder=True, vae="auto"))
    else:
        api.change(pipe, "parallel", None)

    def stepped(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal done
        poll()
        bar.update_absolute(done := min(done + 1, picture.steps))
        return stock(*args, **kwargs)

    if model_management.get_torch_device().type != "cpu":
        model_management.unload_all_models()
    try:
        with around_steps(pipe.scheduler, stepped):
            images = torch.as_tensor(pipe(**arguments)[0])
    except BaseException:
        pipe.maybe_free_model_hooks()
        raise
    return images.flatten(0, -4).movedim(1, -1).float().cpu(), api.report(pipe), notices
