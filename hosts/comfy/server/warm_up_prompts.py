"""Turns a workflow into the prompts of a warm-up, which take a few steps and save nothing."""

import copy
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import execution
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_execution.graph_utils import is_link
from torch import Tensor

import nodes

from ....core.base.sizes import parse_sizes
from ..tuning.schedules import thinned
from .input_order import model_first

STEPS_NODE = "BlockstrideWarmUpSteps"
DEFAULT_STEPS = 3  # the fewest in which every layout has run as it will later
MAX_STEPS = 100

Workflow = dict[str, dict[str, Any]]
"""Nodes by their ids, in the API's format."""


@dataclass(frozen=True)
class WarmUpPrompt:
    size: str
    workflow: Workflow
    output_nodes: list[str]


def with_fewer_steps(model: ModelPatcher, steps: int) -> ModelPatcher:
    """Return a clone of the model whose sampling runs have at most so many steps."""

    def sample(
        executor: Any,
        noise: Tensor,
        latent: Tensor,
        sampler: Any,
        sigmas: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        fewer_sigmas = thinned(sigmas, min(steps, len(sigmas) - 1))
        return executor(noise, latent, sampler, fewer_sigmas, *args, **kwargs)

    model = model.clone()
    others = model.wrappers.get(WrappersMP.OUTER_SAMPLE, {})
    # Ours goes outermost, so that the other wrappers see the steps that run.
    model.wrappers[WrappersMP.OUTER_SAMPLE] = {STEPS_NODE: [sample], **others}
    return model


async def make_prompts(workflow: object, sizes: object, steps: Any) -> list[WarmUpPrompt]:
    """Return a prompt for each size.

    The arguments are as the user gave them, and bad ones raise `ValueError`.
    """
    if not re.fullmatch(r"\d{1,3}", str(steps).strip()) or not 0 < int(steps) <= MAX_STEPS:
        raise ValueError(
            f"steps is {str(steps)[:40]!r}. Set it to a whole number from 1 to {MAX_STEPS}."
        )
    parsed_sizes = parse_sizes(sizes, ("width", "height", "length"))
    prompts = [_make_prompt(_checked(workflow), size, int(steps)) for size in parsed_sizes]
    for prompt in prompts:
        await _validate(prompt)
    return prompts


def _checked(workflow: object) -> Workflow:
    if isinstance(workflow, dict) and isinstance(workflow.get("nodes"), list):
        raise ValueError("The workflow is in the canvas's format. Save it with Export (API).")
    if not (isinstance(workflow, dict) and workflow):
        raise ValueError("The workflow must be an object of nodes, as Export (API) saves it.")
    for node_id, node in workflow.items():
        if not (isinstance(node, dict) and isinstance(node.get("inputs"), dict)):
            raise ValueError(
                f"Node {node_id[:40]!r} has no inputs. Save the workflow with Export (API)."
            )
        class_type = str(node.get("class_type"))
        if class_type not in nodes.NODE_CLASS_MAPPINGS:
            raise ValueError(
                f"Node {node_id[:40]!r} is a {class_type[:80]!r}, which is not installed."
            )
    return workflow


def _make_prompt(original: Workflow, size: Mapping[str, int], steps: int) -> WarmUpPrompt:
    """Set the size, shorten each sampler, and end in previews instead of the output nodes.

    The added nodes also keep a real request from being served a warm-up's result from ComfyUI's
    cache.
    """
    workflow = copy.deepcopy(original)
    tag = f"warm-up {uuid.uuid4().hex[:8]}"

    def add_node(class_type: str, **inputs: Any) -> str:
        node_id = f"{tag} {len(workflow)}"
        workflow[node_id] = {"class_type": class_type, "inputs": inputs}
        return node_id

    output_nodes = []
    is_sized = not size
    for node in list(workflow.values()):
        node_class = nodes.NODE_CLASS_MAPPINGS[node["class_type"]]
        inputs = node["inputs"]
        input_types = _input_types(node_class)
        linked_types = {
            name: input_types.get(name) for name, value in inputs.items() if is_link(value)
        }
        makes_a_latent = (
            "LATENT" in node_class.RETURN_TYPES and "LATENT" not in linked_types.values()
        )
        if makes_a_latent and size.keys() <= input_types.keys():
            inputs.update(size)
            is_sized = True
        for name, linked_type in linked_types.items():
            if linked_type == "MODEL" and "MODEL" not in node_class.RETURN_TYPES:
                inputs[name] = [add_node(STEPS_NODE, model=inputs[name], steps=steps), 0]
        if getattr(node_class, "OUTPUT_NODE", False):
            links = [value for value in inputs.values() if is_link(value)]
            output_nodes += [add_node("PreviewAny", source=link) for link in links]
    if not is_sized:
        raise ValueError(
            f"No node of the workflow makes a latent from {', '.join(size)}. Leave the sizes out."
        )
    if not output_nodes:
        raise ValueError("The workflow has no output node, so nothing in it would run.")
    size_name = "x".join(map(str, size.values())) or "as saved"
    return WarmUpPrompt(size_name, model_first({"prompt": workflow})["prompt"], output_nodes)


def _input_types(node_class: Any) -> dict[str, Any]:
    types = {}
    for group in ("required", "optional"):
        for name, (input_type, *_) in (node_class.INPUT_TYPES().get(group) or {}).items():
            types[name] = input_type
    return types


async def _validate(prompt: WarmUpPrompt) -> None:
    try:
        is_valid, error, _, errors_by_node = await execution.validate_prompt(
            str(uuid.uuid4()), prompt.workflow, prompt.output_nodes
        )
    except Exception as failure:
        raise ValueError(f"ComfyUI can't read the workflow ({failure!r}).") from None
    if is_valid and not errors_by_node:
        return
    causes = [
        f"{node['class_type']}: {node_error['message']}, {node_error['details']}"
        for node in errors_by_node.values()
        for node_error in node["errors"]
    ]
    cause = causes[0] if causes else error["message"]
    raise ValueError(f"ComfyUI refuses the workflow ({prompt.size}). {cause}.")
