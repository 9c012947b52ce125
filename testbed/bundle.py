"""Packs ComfyUI and the packages that a machine with torch usually lacks, for a GPU machine with
no network.

There, `dev.py test --gpu --bundle FILE` and `dev.py bench --gpu --bundle FILE` run from it, and
install nothing.
"""

import argparse
import json
import lzma
import os
import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..dev import MANIFEST, run

MOST_BYTES = 45e6
_FOLDERS = (
    "alembic_db api_server app comfy comfy_api comfy_config comfy_execution comfy_extras "
    "middleware utils"
)
_PACKAGES = (
    "alembic comfy-aimdo comfy-kitchen pydantic pydantic-settings simpleeval SQLAlchemy trampoline"
)
_WITHOUT_DEPENDENCIES = "torchsde"  # which would bring torch
_EXPECTED = (
    "torch torchvision torchaudio transformers tokenizers sentencepiece safetensors einops scipy "
    "numpy PIL yaml aiohttp requests tqdm filelock psutil cloudpickle pytest"
)
_NO_AV = '''"""Stands in for PyAV, which ComfyUI imports at its start and sampling never uses."""


def __getattr__(name):
    def refuse(*args, **kwargs):
        raise RuntimeError("A Blockstride bundle has no PyAV, so it can't read or write media.")

    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {"__new__": refuse})
'''
_STAND_INS = {
    f"av/{name}.py": _NO_AV
    for name in ("__init__", "container", "subtitles/stream", "video/reformatter")
}
_STAND_INS |= {
    "comfyui_frontend_package/__init__.py": "",
    "comfyui_frontend_package/static/index.html": "",
}


def gather(comfyui: Path, tree: Path, python: str, machine: str, more: Sequence[str] = ()) -> None:
    """Copy ComfyUI into `tree` and install the packages there.

    They go beside `main.py`, where ComfyUI and its ranks find them first.
    """
    for name in _FOLDERS.split():
        shutil.copytree(comfyui / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (
        *comfyui.glob("*.py"),
        *map(comfyui.joinpath, ("alembic.ini", "requirements.txt", "LICENSE")),
    ):
        shutil.copy(file, tree)
    lines = (comfyui / "requirements.txt").read_text("utf-8-sig").splitlines()
    pins = {re.split(r"[^\w-]", line)[0]: line for line in lines}
    platforms = [
        f"--platform=manylinux{glibc}_{machine}"
        for glibc in (2014, *(f"_2_{n}" for n in range(17, 29)))
    ]
    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--disable-pip-version-check",
    )
    target = "--only-binary=:all:", f"--python-version={python}", *platforms, "--target", tree
    for name, text in _STAND_INS.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)
    run(*pip, *target, *(pins.get(name, name) for name in _PACKAGES.split()))
    run(*pip, *target, "--no-deps", "--upgrade", _WITHOUT_DEPENDENCIES, *more)
    (tree / MANIFEST).write_text(
        json.dumps({"python": python, "machine": machine, "expects": _EXPECTED.split()})
    )


def pack(tree: Path, file: Path) -> None:
    """Compress the tree. A large dictionary lets xz find what different cards' kernels share."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 1 << 26}]
    with (
        lzma.open(file, "wb", filters=filters) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        archive.add(tree, ".")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py bundle", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE.tar.xz")
    parser.add_argument(
        "--python", default="3.12", choices=[f"3.{minor}" for minor in range(10, 15)]
    )
    parser.add_argument(
        "--machine", default="x86_64", choices=["x86_64", "aarch64"], help="it runs Linux"
    )
    parser.add_argument(
        "--add", nargs="+", default=[], metavar="PACKAGE", help="more, without their dependencies"
    )
    options = parser.parse_args()
    file = Path(os.environ["BLOCKSTRIDE_CALLED_IN"], options.file)
    if file.is_dir() or not file.name.endswith(".tar.xz"):
        parser.error(f"{options.file} is not the name of a .tar.xz file")
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        packed = Path(folder, "packed")
        gather(Path(os.environ["COMFYUI_PATH"]), tree, options.python, options.machine, options.add)
        print("Packing. This takes a minute or two.", flush=True)
        pack(tree, packed)
        shutil.move(packed, file)
    size = file.stat().st_size
    print(
        f"{file} has {size / 1e6:.1f} MB, for Python {options.python} on Linux {options.machine}."
    )
    if size > MOST_BYTES:
        print(
            f"That is over {MOST_BYTES / 1e6:.0f} MB, so with this checkout it may not fit "
            "an upload of 64 MiB."
        )


if __name__ == "__main__":
    main()
