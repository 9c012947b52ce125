"""Sets a rank up as ComfyUI's `main.py` sets up its own process.

The order of the imports matters: ComfyUI reads its flags as it is imported, and torch its
environment. So this file imports nothing of either at its top.
"""

import inspect
import os
import pickle
import sys
from argparse import Namespace
from typing import Any

from ..install.paths import DEMO_MODELS

_GIB = 2**30
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def set_up(device: str, settings: dict[str, Any]) -> None:
    """Import ComfyUI with the host's flags, for this device. `pool.py` makes the settings."""
    # By now the host's path starts with folders that hide ComfyUI's top-level modules.
    sys.path.insert(0, settings["root"])
    from comfy.cli_args import args

    vars(args).update(pickle.loads(settings["args"]))
    args.cpu = device == "cpu"
    if "folders" in settings:
        _use_local_folders(args, settings["root"], *settings["folders"])
    args.fast_disk = True  # ranks share the file's pages, and keep no copies of their own
    _disable_async_allocator(args)
    has_dynamic_vram = settings["dynamic_vram"] and not args.cpu and start_dynamic_vram(args)

    from ....core.comm import cards  # this is the first import of torch

    cards.set_up(device)
    if args.disable_pinned_memory:
        cards.forbid_pinning()

    from comfy import memory_management, model_patcher

    if has_dynamic_vram and enable_dynamic_vram_on(args, cards.local_device(device).index):
        model_patcher.CoreModelPatcher = model_patcher.ModelPatcherDynamic
        memory_management.aimdo_enabled = True

    import comfy.sd  # noqa: F401  (slow, so better now than when the first job waits)


def _disable_async_allocator(args: Namespace) -> None:
    """Switch cudaMallocAsync off, since Ulysses is known to run out of memory under it."""
    args.cuda_malloc = False
    for name in _ALLOCATOR_VARIABLES:
        value = os.environ.get(name, "")
        if "cudaMallocAsync" in value:
            others = [option for option in value.split(",") if "cudaMallocAsync" not in option]
            os.environ[name] = ",".join(others)


def start_dynamic_vram(args: Namespace) -> bool:
    """Start the library of dynamic VRAM, and return whether that worked. It must precede torch.

    Older versions of ComfyUI and of the library have fewer settings.
    """
    from comfy_aimdo import control

    headroom = None if args.reserve_vram is None else int(args.reserve_vram * _GIB)
    options = {"simple_vram_headroom": headroom}
    if "disable_nvml_pressure" in args:
        options["nvml_pressure"] = not args.disable_nvml_pressure
    accepted = inspect.signature(control.init).parameters
    options = {name: value for name, value in options.items() if name in accepted}
    return bool(control.init(**options))


def enable_dynamic_vram_on(args: Namespace, card_index: int) -> bool:
    """Put a card under dynamic VRAM, and return whether that worked."""
    from comfy_aimdo import control

    headroom = int(getattr(args, "vram_headroom", 0) * _GIB)
    try:
        is_ready = control.init_devices([(card_index, headroom) if headroom else card_index])
    except TypeError:  # an older library takes no headroom
        is_ready = control.init_devices([card_index])
    if is_ready:
        control.set_log_warning()
    return bool(is_ready)


def _use_local_folders(args: Namespace, root: str, base_directory: str, *configs: str) -> None:
    """Find models in this machine's folders. On another machine, the host's paths mean nothing."""
    for name in list(vars(args)):
        if name.endswith("_directory"):
            setattr(args, name, None)
    args.base_directory = base_directory

    import folder_paths
    from utils.extra_config import load_extra_path_config

    for config in (os.path.join(root, "extra_model_paths.yaml"), *configs):
        if os.path.isfile(config):
            load_extra_path_config(config)
    for kind, folder in DEMO_MODELS.items():
        folder_paths.add_model_folder_path(kind, folder)
