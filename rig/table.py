"""What the GPU tests and the benchmarks share: their devices, and the Markdown that they write."""

import argparse
import platform
from collections.abc import Iterable, Sequence

import torch

from ..core.parallel import cards
from ..core.parallel.devices import parse_devices
from ..core.parallel.group import transport
from ..dev import ROOT


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help="on this machine's cards, in bf16, within ten minutes")
    parser.add_argument("--torch-only", action="store_true", help="only what needs no ComfyUI, with this Python")
    parser.add_argument("--devices", default="auto", help="as in Parallel Config; cpu,cpu rehearses --gpu")


def devices_of(options: argparse.Namespace) -> tuple[str, ...]:
    """At least two, so the ranks share a card if there is only one."""
    try:
        listed = parse_devices(options.devices)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    if missing := set(listed or ()) - {"cpu", *cards.gpus()}:
        raise SystemExit(f"This machine has no {min(missing)}.")
    if options.gpu and not (listed or cards.gpus()):
        raise SystemExit(f"torch {torch.__version__} sees no GPU. --devices cpu,cpu rehearses the run without one.")
    found = tuple(listed or cards.gpus() or ["cpu"])
    return found * 2 if len(found) == 1 else found


def hardware(devices: Sequence[str]) -> str:
    names = [f"CPU ({platform.machine()})" if one == "cpu" else cards.properties(one).name for one in devices]
    where = ", ".join(names) if len(set(devices)) > 1 else f"one {names[0]}, which they share"
    return (
        f"{len(devices)} ranks on {where}, over {transport(devices)}. {platform.system()}, torch {torch.__version__}."
    )


def write(name: str, caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]
    (path := ROOT / "output" / f"{name}.md").parent.mkdir(exist_ok=True)
    path.write_text(text := "\n".join([caption, "", *lines, ""]), "utf-8")
    print(f"\n{text}\nThis table is in {path}", flush=True)
