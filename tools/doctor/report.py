"""Prints the findings as they come, in Markdown. They name no folder, user or address."""

import math
import os
import platform
import shutil
from collections.abc import Iterable, Iterator
from importlib import metadata, util
from itertools import chain
from pathlib import Path

from ...core.base.sizes import parse_sizes
from ...core.comm.devices import machine_of, parse_devices
from ...hosts.comfy.install import hidden_cards, paths

_PACKAGES = "torch triton flash-attn sageattention xformers comfyui-frontend-package comfy-aimdo diffusers cloudpickle"
_SETTINGS: tuple[str, ...]
_SETTINGS = (
    "CUDA_VISIBLE_DEVICES",
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "PYTORCH_CUDA_ALLOC_CONF",
)
_SETTINGS += ("BLOCKSTRIDE_EXCHANGE",)


def _versions(comfyui: Path | None) -> Iterator[str]:
    yield f"Blockstride {paths.VERSION}, code {paths.code()}"
    yield (
        f"ComfyUI {paths.comfyui_version(comfyui)}"
        if comfyui
        else "ComfyUI was not found (--comfyui names it)"
    )
    yield f"Python {platform.python_version()} on {platform.system()} {platform.release()}, {os.cpu_count()} cores"
    for name in _PACKAGES.split():
        yield from (f"{name} {one.version}" for one in list(metadata.distributions(name=name))[:1])
    yield from (f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ)
    if os.path.isdir("/dev/shm"):
        yield f"{shutil.disk_usage('/dev/shm').free / 2**30:.1f} GB of shared memory free"


def _section(title: str, lines: Iterable[str]) -> bool:
    """Returns whether all is well. A line that starts with FAILED says that it is not."""
    print(f"\n**{title}**\n", flush=True)
    well = True
    try:
        for line in lines:
            print(f"- {line}", flush=True)
            well &= not line.startswith("FAILED")
    except (RuntimeError, OSError, ImportError) as error:
        cause = str(error).replace(str(Path.home()), "~").strip()
        print("- FAILED:", cause.replace("\n", "\n  "), flush=True)
        return False
    return well


def examine(devices: str, folder: str | None, model: Path | None, size: str, cfg: float) -> bool:
    """Returns whether every test passed. Raises `ValueError` for a bad argument, before anything starts."""
    listed, (shape, *others) = (
        parse_devices(devices),
        parse_sizes(size, ("width", "height", "length")),
    )
    if others or not 1 <= cfg < math.inf:
        raise ValueError(
            "--size takes one size."
            if others
            else f"--cfg is {cfg:g}. Set it to a number from 1 up."
        )
    if any(map(machine_of, listed or ())):
        raise ValueError(
            "--devices names another machine's device. Run the doctor on each machine."
        )
    if model and not model.is_file():
        raise ValueError(
            f"{model} is not a file. Name a diffusion model, as in models/diffusion_models."
        )
    try:
        comfyui: Path | None = paths.find_comfyui(folder)
    except ValueError:
        if folder or model:
            raise
        comfyui = None

    print("### Blockstride doctor")
    _section("Versions", _versions(comfyui))
    if lacking := [name for name in ("torch", "cloudpickle", "psutil") if not util.find_spec(name)]:
        return _section(
            "Devices", [f"FAILED: this Python has no {lacking[0]}. Use the one that runs ComfyUI."]
        )
    from ...core.comm import cards
    from . import families, hardware, layouts

    chosen = hardware.chosen(listed)
    seen = 1 if comfyui and hidden_cards.flags(comfyui) else len(cards.gpus())
    well = _section(
        "Devices", chain(hardware.devices(), hidden_cards.advice(comfyui, seen) if comfyui else ())
    )
    well &= _section("Links and self-test", hardware.tested(chosen))
    if comfyui:
        timed = chosen if listed or len(set(chosen)) > 1 else chosen[:1]
        well &= _section("In ComfyUI", layouts.tested(comfyui, chosen, timed, model, shape, cfg))
        well &= _section("Models", families.listed(comfyui))
    return well
