"""Makes a rank able to run nodes, as `main.py` does for ComfyUI's own process.

`main.py` itself must never run in a worker, since it empties the folder of temporary files.
"""

import asyncio
import importlib
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any

import folder_paths
import torch
from comfy.cli_args import args

from ....core.patches.foreign import PACKAGE
from ....core.workers.rank import Rank
from ..ranks import memory_accounting, model_jobs

_DIRECTORIES = ("input", "output", "temp", "user")


@dataclass(frozen=True)
class WorkerSettings:
    """What a worker copies from ComfyUI's process."""

    model_folders: dict[str, Any]
    directories: dict[str, str]
    threads: int
    spare_ram_gb: float
    """The RAM below which the executor drops outputs that it has cached."""
    group: Sequence[str]
    """The cards over which the worker may split a prompt."""
    pinned_bytes: float

    @staticmethod
    def of(executor: Any, group: Sequence[str], processes: int) -> "WorkerSettings":
        """Return the settings of this process, which is one of so many that pin memory."""
        return WorkerSettings(
            model_folders=dict(folder_paths.folder_names_and_paths),
            directories={
                name: getattr(folder_paths, f"get_{name}_directory")() for name in _DIRECTORIES
            },
            threads=torch.get_num_threads(),
            spare_ram_gb=executor.cache_args["ram"],
            group=group,
            pinned_bytes=memory_accounting.PINNED_BUDGET / processes,
        )


def set_up(rank: Rank, settings: WorkerSettings) -> None:
    """Load ComfyUI's nodes and ours, and drop any models that the rank held for splitting."""
    for key in [key for key in rank.kept if isinstance(key, int)]:
        model_jobs.drop(rank, key)
    folder_paths.folder_names_and_paths.update(settings.model_folders)
    for name, directory in settings.directories.items():
        getattr(folder_paths, f"set_{name}_directory")(directory)
    torch.set_num_threads(settings.threads)
    memory_accounting.limit_pinned_memory(settings.pinned_bytes)

    # This must come first. Importing `nodes` may let another module take the name `utils`.
    importlib.import_module("utils.install_util")
    from server import PromptServer

    if not hasattr(PromptServer, "instance"):
        args.enable_manager = False
        args.enable_assets = False
        args.front_end_root = os.curdir  # or it might download one
        PromptServer(asyncio.new_event_loop())  # packs expect one, and it never listens
        with importing():
            asyncio.run(_load_stock_nodes())


async def _load_stock_nodes() -> None:
    import nodes

    await nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=not args.disable_api_nodes)
    extension = importlib.import_module(PACKAGE).comfy_entrypoint()
    for node_class in await extension.get_node_list():
        nodes.NODE_CLASS_MAPPINGS[node_class.GET_SCHEMA().node_id] = node_class


@contextmanager
def importing() -> Iterator[None]:
    """Let modules load as in ComfyUI's process, without repeating their greetings in its log."""
    with torch.inference_mode(False), redirect_stdout(_Sink()), redirect_stderr(_Sink()):
        yield


class _Sink(io.StringIO):
    """Keeps nothing, since a pack's logger may hold on to it."""

    def write(self, text: str) -> int:
        return len(text)
