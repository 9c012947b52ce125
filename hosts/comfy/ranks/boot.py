"""Sets a rank up as ComfyUI's `main.py` sets up its own process. The order of the imports is the point."""

import inspect
import os
import pickle
import sys
from typing import Any

from ..install.paths import DEMO_MODELS


def set_up(device: str, settings: dict[str, Any]) -> None:
    sys.path.insert(
        0, settings["root"]
    )  # by now the host's path starts with folders that hide its top-level modules
    from comfy.cli_args import args

    vars(args).update(pickle.loads(settings["args"]))
    args.cpu = device == "cpu"
    if "folders" in settings:
        _use_own_folders(args, settings["root"], *settings["folders"])
    args.fast_disk = True  # ranks share the file's pages, and keep no copies of their own
    args.cuda_malloc = False
    for name in (
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_ALLOC_CONF",
    ):  # Ulysses is known to run out of memory under it
        if "cudaMallocAsync" in os.environ.get(name, ""):
            os.environ[name] = ",".join(
                part for part in os.environ[name].split(",") if "cudaMallocAsync" not in part
            )

    dynamic = settings["dynamic_vram"] and not args.cpu and start_dynamic_vram(args)
    from ....core.comm import cards

    cards.set_up(device)
    if args.disable_pinned_memory:
        cards.forbid_pinning()
    from comfy import memory_management, model_patcher

    if dynamic and give_dynamic_vram(args, cards.own_device(device).index):
        model_patcher.CoreModelPatcher = model_patcher.ModelPatcherDynamic
        memory_management.aimdo_enabled = True
    import comfy.sd  # noqa: F401  (slow, so better now than when the first job waits)


def start_dynamic_vram(args: Any) -> bool:
    """Before torch is imported. Older versions of ComfyUI and of its library have fewer settings."""
    from comfy_aimdo import control

    wanted = {
        "simple_vram_headroom": None
        if args.reserve_vram is None
        else int(args.reserve_vram * 2**30)
    }
    wanted |= (
        {"nvml_pressure": not args.disable_nvml_pressure} if "disable_nvml_pressure" in args else {}
    )
    known = inspect.signature(control.init).parameters
    return bool(control.init(**{name: value for name, value in wanted.items() if name in known}))


def give_dynamic_vram(args: Any, card: int) -> bool:
    from comfy_aimdo import control

    headroom = int(getattr(args, "vram_headroom", 0) * 2**30)
    try:
        ready = control.init_devices([(card, headroom) if headroom else card])
    except TypeError:
        ready = control.init_devices([card])
    if ready:
        control.set_log_warning()
    return bool(ready)


def _use_own_folders(args: Any, root: str, base: str, *configs: str) -> None:
    """On another machine, where the host's paths mean nothing."""
    vars(args).update(
        {name: None for name in vars(args) if name.endswith("_directory")}, base_directory=base
    )
    import folder_paths
    from utils.extra_config import load_extra_path_config

    for config in filter(os.path.isfile, (os.path.join(root, "extra_model_paths.yaml"), *configs)):
        load_extra_path_config(config)
    for kind, folder in DEMO_MODELS.items():
        folder_paths.add_model_folder_path(kind, folder)
