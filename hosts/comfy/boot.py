"""Sets a rank up as ComfyUI's `main.py` sets up its own process. The order of the imports is the point."""

import os
import pickle
import sys
from typing import Any

from .installation import DEMO_MODELS


def set_up(device: str, settings: dict[str, Any]) -> None:
    sys.path.insert(0, settings["root"])  # by now the host's path starts with folders that hide its top-level modules
    from comfy.cli_args import args

    vars(args).update(pickle.loads(settings["args"]))
    args.cpu = device == "cpu"
    if "folders" in settings:
        _use_own_folders(args, settings["root"], *settings["folders"])
    args.fast_disk = True  # ranks share the file's pages, and keep no copies of their own
    args.cuda_malloc = False
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):  # Ulysses is known to run out of memory under it
        if "cudaMallocAsync" in os.environ.get(name, ""):
            os.environ[name] = ",".join(part for part in os.environ[name].split(",") if "cudaMallocAsync" not in part)

    dynamic = settings["dynamic_vram"] and not args.cpu
    if dynamic:
        from comfy_aimdo import control

        reserved = None if args.reserve_vram is None else int(args.reserve_vram * 2**30)
        control.init(simple_vram_headroom=reserved, nvml_pressure=not args.disable_nvml_pressure)

    import torch

    if not args.cpu:
        torch.accelerator.set_device_index(int(device.partition(":")[2]))

    from comfy import memory_management, model_patcher

    if dynamic and control.init_devices([(torch.device(device).index, int(args.vram_headroom * 2**30))]):
        control.set_log_warning()
        model_patcher.CoreModelPatcher = model_patcher.ModelPatcherDynamic
        memory_management.aimdo_enabled = True

    import comfy.sd  # noqa: F401  (slow, so better now than when the first job waits)


def _use_own_folders(args: Any, root: str, base: str, *configs: str) -> None:
    """On another machine, where the host's paths mean nothing."""
    vars(args).update({name: None for name in vars(args) if name.endswith("_directory")}, base_directory=base)
    import folder_paths
    from utils.extra_config import load_extra_path_config

    for config in filter(os.path.isfile, (os.path.join(root, "extra_model_paths.yaml"), *configs)):
        load_extra_path_config(config)
    for kind, folder in DEMO_MODELS.items():
        folder_paths.add_model_folder_path(kind, folder)
