"""Blockstride's commands."""

import argparse
import logging
import os
import socket
import sys
from pathlib import Path

from .core.parallel.devices import parse_devices
from .core.workers import agent, settings
from .core.workers.link import Refused
from .hosts.comfy.installation import find_comfyui, versions


def _worker(options: argparse.Namespace) -> None:
    logging.basicConfig(level=logging.INFO, format="Blockstride: %(message)s")
    root, host = find_comfyui(options.comfyui), settings.Address.parse(options.host, "the host")
    (device, *others) = parse_devices(f"{options.name}/{options.device}") or ()
    if others:
        raise ValueError("--device takes one device. For several, start one process for each with torchrun.")
    folders = [Path(path).resolve() for path in (options.base_directory or root, *options.extra_model_paths_config)]
    if missing := next((path for path in folders if not path.exists()), None):
        raise ValueError(f"{missing} does not exist.")
    try:
        own = {"root": str(root), "folders": list(map(str, folders))}
        agent.offer(host, settings.secret(), device, versions(root), own)
    except Refused as refusal:
        raise ValueError(f"{device} can't join {host}, because {refusal}.") from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="blockstride", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "Offer a device of this machine to ComfyUI on another. Both need the same BLOCKSTRIDE_SECRET."
    worker = commands.add_parser("worker", help=about, description=about)
    worker.add_argument("host", help="that ComfyUI's BLOCKSTRIDE_LISTEN, such as 10.0.0.1:29600")
    worker.add_argument("--name", default=socket.gethostname().partition(".")[0], help="this machine's, in workflows")
    worker.add_argument(
        "--device", default=os.environ.get("LOCAL_RANK", "0"), help="a number or cpu; by default torchrun's"
    )
    worker.add_argument("--comfyui", help="its folder here; by default COMFYUI_PATH, or the one that holds this pack")
    worker.add_argument("--base-directory", help="as for ComfyUI, the folder that holds models/")
    worker.add_argument("--extra-model-paths-config", nargs="+", default=[], metavar="FILE", help="as for ComfyUI")
    worker.set_defaults(command=_worker)
    options = parser.parse_args()
    try:
        options.command(options)
    except ValueError as error:
        sys.exit(f"Blockstride: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
