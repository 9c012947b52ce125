"""Blockstride's commands. Those that need torch import it when they run."""

import argparse
import importlib.util
import io
import logging
import os
import runpy
import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

if not __package__:  # python FOLDER
    runpy.run_path(str(Path(__file__).with_name("blockstride.py")), run_name="__main__")
    sys.exit()

from .core.comm.devices import parse_devices
from .core.workers import agent, settings
from .core.workers.link import Refused
from .hosts.comfy.install import write_loader
from .hosts.comfy.install.paths import find_comfyui, versions
from .tools.editor import files, rules
from .tools.editor.graph import NotAWorkflow


def _accelerate(options: argparse.Namespace) -> None:
    edit: files.Edit = rules.remove
    if not options.remove:
        edit = partial(rules.accelerate, quality="exact" if options.no_cache else options.quality)
    try:
        changes = files.edit_file(options.workflow, options.output, edit)
    except NotAWorkflow as error:
        raise ValueError(f"{options.workflow} can't be read as a workflow: {error}.") from None
    lines = []
    for title, items in (("Changed:", changes.changed), ("Left alone:", changes.left)):
        if items:
            lines.append(title)
            lines.extend(f"  {item}" for item in items)
    if changes.advice and changes.cached:
        lines.append(f"{changes.advice} --quality exact keeps it as it is.")
    elif changes.advice:
        lines.append(changes.advice)
    # The workflow itself may have gone to the standard output.
    stream = sys.stdout if options.output.is_file() else sys.stderr
    print("\n".join(lines), file=stream)


def _doctor(options: argparse.Namespace) -> None:
    from .tools.doctor.report import examine

    if not examine(options.devices, options.comfyui, options.model, options.size, options.cfg):
        sys.exit(1)


def _install(options: argparse.Namespace) -> None:
    print(f"The loader is in {write_loader.install(options.comfyui)}. Restart ComfyUI.")
    if not importlib.util.find_spec("torch"):
        print(
            "This Python has no torch, so it is not ComfyUI's. That one needs the package "
            "cloudpickle."
        )


def _worker(options: argparse.Namespace) -> None:
    logging.basicConfig(level=logging.INFO, format="Blockstride: %(message)s")
    root = find_comfyui(options.comfyui)
    host = settings.Address.parse(options.host, "the host")
    device, *more_devices = parse_devices(f"{options.name}/{options.device}") or ()
    if more_devices:
        raise ValueError(
            "--device takes one device. For several, start one process for each with torchrun."
        )
    typed_paths = [options.base_directory or root, *options.extra_model_paths_config]
    model_paths = [Path(path).resolve() for path in typed_paths]
    for path in model_paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist.")
    local_settings = {"root": str(root), "folders": list(map(str, model_paths))}
    secret = settings.secret()
    agent.check_device(device)
    try:
        agent.offer_device(host, secret, device, versions(root), local_settings)
    except Refused as refusal:
        raise ValueError(f"{device} can't join {host}, because {refusal}.") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="blockstride", description="Blockstride's commands.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    comfyui_help = "its folder here; by default COMFYUI_PATH, or the one that holds this pack"

    def command(
        function: Callable[[argparse.Namespace], None], about: str
    ) -> argparse.ArgumentParser:
        name = function.__name__.lstrip("_")
        subparser = commands.add_parser(name, help=about, description=about)
        subparser.set_defaults(command=function)
        return subparser

    edit = command(
        _accelerate,
        (
            "Put Accelerate before each sampler of a workflow, and Parallel VAE before its VAE's "
            "users."
        ),
    )
    edit.add_argument(
        "workflow",
        type=Path,
        metavar="IN",
        help="JSON in the canvas's or the API's format, or a PNG",
    )
    edit.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="JSON, or a PNG if IN is one",
    )
    modes = edit.add_mutually_exclusive_group()
    modes.add_argument(
        "--quality", choices=("exact", "close", "fast"), default="close", help="as on the node"
    )
    modes.add_argument(
        "--no-cache", action="store_true", help="add only what leaves the picture as it is"
    )
    modes.add_argument("--remove", action="store_true", help="take out what this command has added")

    doctor = command(
        _doctor, "List versions, devices and links, and test that two ranks match one."
    )
    doctor.add_argument(
        "model", type=Path, nargs="?", help="a diffusion model's file, to time each layout on"
    )
    doctor.add_argument("--devices", default="auto", help="as in Parallel Config")
    doctor.add_argument(
        "--size", default="", help="for the model: 1024x1024, or 832x480x33 with frames"
    )
    doctor.add_argument(
        "--cfg", type=float, default=1.0, help="for the model; above 1, CFG parallel is timed too"
    )
    doctor.add_argument("--comfyui", help=comfyui_help)

    install = command(
        _install, "Let a ComfyUI load this copy, by a small folder in its custom_nodes."
    )
    install.add_argument(
        "comfyui", metavar="COMFYUI_DIR", help="the folder that holds custom_nodes"
    )

    about = (
        "Offer a device of this machine to ComfyUI on another. Both need the same "
        "BLOCKSTRIDE_SECRET."
    )
    worker = command(_worker, about)
    worker.add_argument("host", help="that ComfyUI's BLOCKSTRIDE_LISTEN, such as 10.0.0.1:29600")
    worker.add_argument(
        "--name",
        default=socket.gethostname().partition(".")[0],
        help="this machine's, in workflows",
    )
    worker.add_argument(
        "--device",
        default=os.environ.get("LOCAL_RANK", "0"),
        help="a number or cpu; by default torchrun's",
    )
    worker.add_argument("--comfyui", help=comfyui_help)
    worker.add_argument("--base-directory", help="as for ComfyUI, the folder that holds models/")
    worker.add_argument(
        "--extra-model-paths-config", nargs="+", default=[], metavar="FILE", help="as for ComfyUI"
    )
    return parser


def main() -> None:
    options = _parser().parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe can't take every node's title
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.command(options)
    except ValueError as error:
        sys.exit(f"Blockstride: {error}")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        sys.exit(f"Blockstride: {cause}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
