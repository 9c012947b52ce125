"""Prints the findings as they come, in Markdown. They name no folder, user or address."""

import math
import os
import platform
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

from ...core.base.sizes import parse_sizes
from ...core.comm.devices import machine_of, parse_devices
from ...hosts.comfy.install import hidden_cards, paths

_PACKAGES = (
    "torch",
    "triton",
    "flash-attn",
    "sageattention",
    "xformers",
    "comfyui-frontend-package",
    "comfy-aimdo",
    "diffusers",
    "cloudpickle",
)
_NEEDED_PACKAGES = "torch", "cloudpickle", "psutil"
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "PYTORCH_CUDA_ALLOC_CONF",
    "BLOCKSTRIDE_EXCHANGE",
)


def examine(devices: str, folder: str | None, model: Path | None, size: str, cfg: float) -> bool:
    """Print the whole report, and return whether every test passed.

    A bad argument raises `ValueError` before anything starts.
    """
    listed = parse_devices(devices)
    sizes = parse_sizes(size, ("width", "height", "length"))
    _check_arguments(listed or (), len(sizes), model, cfg)
    comfyui = _find_comfyui(folder, is_needed=bool(folder or model))

    print("### Blockstride doctor")
    _print_section("Versions", _versions(comfyui))
    for name in _NEEDED_PACKAGES:
        if not util.find_spec(name):
            line = f"FAILED: this Python has no {name}. Use the one that runs ComfyUI."
            return _print_section("Devices", [line])
    from . import families, hardware, layouts

    ranks = hardware.chosen(listed)
    passed = _print_section("Devices", _devices(comfyui))
    passed &= _print_section("Links and self-test", hardware.tested(ranks))
    if comfyui:
        timed_devices = ranks if listed or len(set(ranks)) > 1 else ranks[:1]
        lines = layouts.tested(comfyui, ranks, timed_devices, model, sizes[0], cfg)
        passed &= _print_section("In ComfyUI", lines)
        passed &= _print_section("Models", families.listed(comfyui))
    return passed


def _check_arguments(
    devices: Sequence[str], size_count: int, model: Path | None, cfg: float
) -> None:
    if size_count > 1:
        raise ValueError("--size takes one size.")
    if not 1 <= cfg < math.inf:
        raise ValueError(f"--cfg is {cfg:g}. Set it to a number from 1 up.")
    if any(map(machine_of, devices)):
        raise ValueError(
            "--devices names another machine's device. Run the doctor on each machine."
        )
    if model and not model.is_file():
        raise ValueError(
            f"{model} is not a file. Name a diffusion model, as in models/diffusion_models."
        )


def _find_comfyui(folder: str | None, is_needed: bool) -> Path | None:
    try:
        return paths.find_comfyui(folder)
    except ValueError:
        if is_needed:
            raise
        return None


def _versions(comfyui: Path | None) -> Iterator[str]:
    yield f"Blockstride {paths.VERSION}, code {paths.code_digest()}"
    if comfyui:
        yield f"ComfyUI {paths.comfyui_version(comfyui)}"
    else:
        yield "ComfyUI was not found (--comfyui names it)"
    system = f"{platform.system()} {platform.release()}"
    yield f"Python {platform.python_version()} on {system}, {os.cpu_count()} cores"
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"
    for name in _VARIABLES:
        if name in os.environ:
            yield f"{name}={os.environ[name]}"
    if os.path.isdir("/dev/shm"):
        yield f"{shutil.disk_usage('/dev/shm').free / 2**30:.1f} GB of shared memory free"


def _devices(comfyui: Path | None) -> Iterator[str]:
    from ...core.comm import cards
    from . import hardware

    yield from hardware.devices()
    if comfyui:
        cards_that_comfyui_sees = 1 if hidden_cards.required_flags(comfyui) else len(cards.gpus())
        yield from hidden_cards.advice(comfyui, cards_that_comfyui_sees)


def _print_section(title: str, lines: Iterable[str]) -> bool:
    """Print the lines as they come, and return whether none of them starts with FAILED."""
    print(f"\n**{title}**\n", flush=True)
    passed = True
    try:
        for line in lines:
            print(f"- {line}", flush=True)
            passed &= not line.startswith("FAILED")
    except (RuntimeError, OSError, ImportError) as error:
        cause = str(error).replace(str(Path.home()), "~").strip()
        print("- FAILED:", cause.replace("\n", "\n  "), flush=True)
        return False
    return passed
