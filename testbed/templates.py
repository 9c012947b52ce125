"""Sorts ComfyUI's official templates by their models, and adds up how much each is used.

A template names its weights and does not hold them, so the model is told from the file's name. With
--check, the command fails if a much-used family gets no record on the ComfyUI at hand.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

UNET = "UNets"
INSPECTED = "Any other transformer"
# The first match counts, and none means INSPECTED. The other values are the names of ModelSpecs.
_MODELS = {
    r"chroma-radiance|humo|dancer|causal_forcing|pid_": INSPECTED,
    r"dreamshaper|v1-5-|sd_xl|svd|lotus": UNET,
    r"h3_image": "MiniMax H3 Image",
    r"minimax_h3|fasth3": "MiniMax H3",
    r"ltx-2": "LTX-2",
    r"ltx-video": "LTX-Video",
    r"z_image|netayume|newbie": "Z-Image, Lumina 2",
    r"scail": "SCAIL 1, 2",
    r"wan.*vace": "Wan VACE",
    r"wan.*camera": "Wan Fun Camera",
    r"wan.*s2v": "Wan S2V",
    r"wan_animate_2": "Wan Animate 2",
    r"wan.*animate": "Wan Animate",
    r"wan2|chrono_edit": "Wan 2.1, 2.2",
    r"krea2": "Krea 2",
    r"qwen_image_2\.1": "Qwen-Image 2.1",
    r"qwen_image|firered": "Qwen-Image, Edit",
    r"mage_flow": "Mage-Flow",
    r"anima-": "Anima",
    r"flux3": "FLUX 3",
    r"flux.?[12]|longcat_image|ovis": "Flux.1, Kontext, Flux.2",
    r"chroma": "Chroma",
    r"hunyuan.?video|capybara": "HunyuanVideo 1, 1.5",
    r"sd3": "SD3.5",
}
_NOT_SAMPLED = "sam3", "rt_detr", "sdpose"  # detectors, which a model's loader also reads
_PACKAGE = "comfyui_workflow_templates_json"
_MUCH_USED = 0.01


def _nodes(workflow: Any) -> list[Any]:
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph["nodes"]]


def _model(file: str) -> str:
    return next(
        (name for pattern, name in _MODELS.items() if re.search(pattern, file.lower())), INSPECTED
    )


def _installed() -> Path:
    return Path(str(files(_PACKAGE) / "templates"))


def official(folder: Path | None = None) -> Iterator[tuple[str, Any]]:
    """Yield the name and workflow of each template that has a sampler."""
    for path in sorted((folder or _installed()).glob("*.json")):
        workflow = json.loads(path.read_bytes())
        nodes = _nodes(workflow) if "nodes" in workflow else []
        if any(re.match(r"KSampler(Advanced)?$|SamplerCustom", node["type"]) for node in nodes):
            yield path.stem, workflow


def classified(folder: Path | None = None) -> Iterator[tuple[str, set[str]]]:
    """Yield the name and model families of each template that has a sampler."""
    for name, workflow in official(folder):
        loaded = [
            node["widgets_values"][0]
            for node in _nodes(workflow)
            if re.search("UNETLoader|CheckpointLoader", node["type"])
        ]
        yield (
            name,
            {_model(file) for file in loaded if not file.startswith(_NOT_SAMPLED)} or {INSPECTED},
        )


def usage(folder: Path) -> dict[str, float]:
    """Return each family's share of use, by the makers' counts.

    A template with several families gives each an equal part.
    """
    counts = {}
    for group in json.loads((folder / "index.json").read_bytes()):
        for template in group["templates"]:
            counts[template["name"]] = template.get("usage", 0)
    uses: dict[str, float] = {}
    for name, families in classified(folder):
        for family in families:
            uses[family] = uses.get(family, 0) + counts.get(name, 0) / len(families)
    total = sum(uses.values())
    return {family: count / total for family, count in Counter(uses).most_common()}


def unserved(shares: dict[str, float], fitting: Collection[str]) -> list[str]:
    """Return the much-used families that should have a ModelSpec, and have none that fits."""
    return [
        name
        for name, share in shares.items()
        if share >= _MUCH_USED and name not in (*fitting, UNET, INSPECTED)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py templates", description=__doc__)
    parser.add_argument(
        "--version", help="of comfyui-workflow-templates-json; by default the newest"
    )
    parser.add_argument(
        "--check", action="store_true", help="ask the ComfyUI at hand whether each record fits"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        wanted = _PACKAGE + (f"=={options.version}" if options.version else "")
        if subprocess.call(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, wanted]
        ):
            raise SystemExit(f"pip could not fetch {wanted}.")
        print(next(Path(folder).glob("*.dist-info")).stem)
        shares = usage(Path(folder, _PACKAGE, "templates"))
    print(*(f"{share:7.2%} {name}" for name, share in shares.items()), sep="\n")
    print(f"{1 - shares.get(UNET, 0) - shares.get(INSPECTED, 0):7.2%} have a record")
    if options.check:
        from ..tools.doctor.families import survey

        result = survey(Path(os.environ["COMFYUI_PATH"]))
        if lost := unserved(shares, result.fitting):
            raise SystemExit(
                "\n".join(
                    f"{name}: {result.lost.get(name, 'this ComfyUI has no such class')}"
                    for name in lost
                )
            )


if __name__ == "__main__":
    main()
