"""What the GPU tests and the benchmarks share: their devices, and the Markdown that they write."""

import argparse
import os
import platform
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import torch

from ..core.comm import cards
from ..core.comm.devices import parse_devices
from ..core.comm.rendezvous import transport
from ..dev import ROOT

Row = Sequence[object]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu", action="store_true", help="on this machine's cards, in bf16, within ten minutes"
    )
    parser.add_argument(
        "--torch-only", action="store_true", help="only what needs no ComfyUI, with this Python"
    )
    parser.add_argument(
        "--devices", default="auto", help="as in Parallel Config; cpu,cpu rehearses --gpu"
    )
    parser.add_argument(
        "--bundle", metavar="FILE", help="run from this file of `dev.py bundle`, with this Python"
    )
    parser.add_argument(
        "--output", default=ROOT / "output", metavar="FOLDER", help="where the results are written"
    )


def devices_of(options: argparse.Namespace) -> tuple[str, ...]:
    """Return at least two devices. If there is only one card, the ranks share it."""
    try:
        listed = parse_devices(options.devices)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    if missing := set(listed or ()) - {"cpu", *cards.gpus()}:
        raise SystemExit(f"This machine has no {min(missing)}.")
    if options.gpu and not (listed or cards.gpus()):
        raise SystemExit(
            f"torch {torch.__version__} sees no GPU. --devices cpu,cpu rehearses the run "
            "without one."
        )
    devices = tuple(listed or cards.gpus() or ["cpu"])
    return devices * 2 if len(devices) == 1 else devices


def hardware(devices: Sequence[str]) -> str:
    """Describe the devices and the software, for a table's caption."""
    names = [
        f"CPU ({platform.machine()})" if device == "cpu" else cards.properties(device).name
        for device in devices
    ]
    where = ", ".join(names) if len(set(devices)) > 1 else f"one {names[0]}, which they share"
    return (
        f"{len(devices)} ranks on {where}, over {transport(devices)}. {platform.system()}, torch "
        f"{torch.__version__}."
    )


class Table:
    """A Markdown table that is saved after each row, so a run that is cut off keeps its results."""

    def __init__(
        self, options: argparse.Namespace, name: str, caption: str, header: Sequence[str]
    ) -> None:
        self.path = Path(
            os.environ.get("BLOCKSTRIDE_CALLED_IN", ""), options.output, f"{name}.md"
        ).absolute()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._caption = caption
        self._header = header
        self._rows: dict[str, Sequence[Row]] = {}
        self._write(finished=False)

    def put(self, key: str, *rows: Row) -> None:
        """Add rows, in place of any earlier ones with that key."""
        self._rows[key] = rows
        self._write(finished=False)

    def finish(self) -> None:
        print(f"\n{self._write(finished=True)}\nThis table is in {self.path}", flush=True)

    def _write(self, finished: bool) -> str:
        rows = self._header, ["---"] * len(self._header), *chain(*self._rows.values())
        lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
        caption = self._caption if finished else f"{self._caption} This run has not finished."
        text = "\n".join([caption, "", *lines, ""])
        draft = self.path.with_suffix(".part")
        draft.write_text(text, "utf-8")
        draft.replace(self.path)
        return text
