"""Sorts ComfyUI's official templates by what Blockstride would give them. `python dev.py templates` lists them.

A template names its weights and does not hold them, so the model is told from the file's name.
"""

import json
import re
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

UNET, INSPECTED = "UNets", "Any other transformer"
# The first match counts. The values are the names of records, or the two above.
_MODELS = {
    r"chroma-radiance|humo|scail|dancer|causal_forcing|hunyuan.?3d|pid_|pixeldit|ace.?step|anima-|boogu|ernie|hidream"
    r"|ideogram|joyai|kandinsky|lens_|mage_flow|omnigen|seedvr|stable.audio|triposplat|void_": INSPECTED,
    r"dreamshaper|v1-5-|sd_xl|svd|lotus": UNET,
    r"minimax_h3": "MiniMax H3",
    r"ltx-2": "LTX-2",
    r"ltx-video": "LTX-Video",
    r"z_image|netayume|newbie": "Z-Image, Lumina 2",
    r"wan.*vace": "Wan VACE",
    r"wan.*camera": "Wan Fun Camera",
    r"wan.*s2v": "Wan S2V",
    r"wan.*animate": "Wan Animate",
    r"wan2|chrono_edit": "Wan 2.1, 2.2",
    r"krea2": "Krea 2",
    r"qwen_image|firered": "Qwen-Image, Edit",
    r"flux|longcat_image|ovis": "Flux.1, Kontext, Flux.2",
    r"chroma": "Chroma",
    r"hunyuan.?video|capybara": "HunyuanVideo 1, 1.5",
    r"sd3": "SD3.5",
}
_NOT_SAMPLED = "sam3"  # a segmentation model, which a checkpoint loader also reads


def _nodes(workflow: Any) -> list[Any]:
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph["nodes"]]


def _model(file: str) -> str:
    for pattern, name in _MODELS.items():
        if re.search(pattern, file.lower()):
            return name
    raise LookupError(f"no rule tells which model {file} is")


def official() -> Iterator[tuple[str, Any]]:
    """The name and workflow of each template with a sampler."""
    for path in sorted((files("comfyui_workflow_templates_json") / "templates").iterdir(), key=str):
        workflow = json.loads(path.read_text("utf-8")) if path.name.endswith(".json") else {}
        nodes = _nodes(workflow) if "nodes" in workflow else []
        if any(re.match(r"KSampler(Advanced)?$|SamplerCustom", node["type"]) for node in nodes):
            yield path.name.removesuffix(".json"), workflow


def classified() -> Iterator[tuple[str, set[str]]]:
    """For each of those: its name, its models, and its nodes that keep them from the ranks."""
    for name, workflow in official():
        nodes = _nodes(workflow)
        loaded = [n["widgets_values"][0] for n in nodes if re.search("UNETLoader|CheckpointLoader", n["type"])]
        yield name, {_model(file) for file in loaded if not file.startswith(_NOT_SAMPLED)}


if __name__ == "__main__":
    for template, kinds in classified():
        print(f"{template:60} {'; '.join(sorted(kinds))}")
