"""The node that spreads a model over ranks."""

from collections.abc import Mapping
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..core.comm.devices import MAX_RANKS, parse_devices, parse_speeds
from ..core.comm.layout import MAX_BANDS
from ..core.comm.parallel_config import ParallelConfig
from ..hosts.comfy.ranks import pool
from ..hosts.comfy.report import Reporter
from .common import ADVANCED_MENU, MODEL_OUTPUT_TOOLTIP, Config

_CONFIG_OUTPUT = 1


def _degree(name: str, tooltip: str) -> io.Input:
    advanced = None if name in ("ulysses", "cfg") else True
    return io.Int.Input(
        name, default=1, min=1, max=MAX_RANKS, optional=True, tooltip=tooltip, advanced=advanced
    )


def _classes_linked_to(output: list[object], prompt: Mapping[str, Any]) -> set[str]:
    """Return the classes of the nodes that read an output, which is a node's id and an index."""
    readers = [node for node in prompt.values() if output in node.get("inputs", {}).values()]
    return {node["class_type"] for node in readers}


class _NoModel:
    """Stands at the model output when there is no model input.

    An ExecutionBlocker's message would not reach the history.
    """

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "Parallel Config has no model to pass on. Connect a model to its model input."
        )


class ParallelConfigNode(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideParallelConfig",
            display_name="Parallel Config",
            category=ADVANCED_MENU,
            search_aliases=["multi gpu", "gpu"],
            description=(
                "Runs the model on several GPUs, in a way that you can set. The picture stays "
                "the same."
            ),
            inputs=[
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="Leave it out to make only a config for other nodes.",
                ),
                io.String.Input(
                    "devices",
                    default="auto",
                    optional=True,
                    tooltip=(
                        "Leave it at auto for every GPU, or list them: 0,1. name/0 is on another "
                        "machine."
                    ),
                ),
                _degree(
                    "ulysses",
                    (
                        "GPUs that share one picture. Leave all these numbers at 1 to have them "
                        "chosen."
                    ),
                ),
                _degree(
                    "cfg",
                    "Not the guidance scale: 2 runs the positive and the negative on a GPU each.",
                ),
                _degree(
                    "ring",
                    "GPUs that share one picture in another way. Try it if ulysses mostly waits.",
                ),
                _degree(
                    "tensor",
                    (
                        "GPUs that each hold a slice of every block. It saves VRAM, and needs a "
                        "fast link."
                    ),
                ),
                _degree("data", "GPUs that share the batch."),
                _degree(
                    "pipeline",
                    "GPUs that each hold some of the blocks. It saves VRAM, and no time.",
                ),
                io.Int.Input(
                    "bands",
                    default=1,
                    min=1,
                    max=MAX_BANDS,
                    optional=True,
                    advanced=True,
                    tooltip=(
                        "Above 1, the pipeline's GPUs work at once (PipeFusion). That changes "
                        "the picture."
                    ),
                ),
                io.Int.Input(
                    "warmup_steps",
                    default=2,
                    min=1,
                    max=10000,
                    optional=True,
                    advanced=True,
                    tooltip="With bands, the steps at the start that run exactly.",
                ),
                io.String.Input(
                    "speeds",
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip=(
                        "auto measures the devices. Or give each listed device's relative speed: "
                        "1, 0.5."
                    ),
                ),
                io.Boolean.Input(
                    "records",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip=(
                        "Off splits every block as if Blockstride did not know the model. It is "
                        "slower."
                    ),
                ),
            ],
            outputs=[
                io.Model.Output(tooltip=MODEL_OUTPUT_TOOLTIP),
                Config.Output(
                    display_name="config", tooltip="Gives these GPUs to the other parallel nodes."
                ),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher | None = None,
        devices: str = "auto",
        speeds: str = "auto",
        **degrees: Any,
    ) -> io.NodeOutput:
        from ..hosts.comfy.sampling.requests import with_ranks

        config = ParallelConfig(parse_devices(devices), parse_speeds(speeds), **degrees)
        if model is None:
            users = _classes_linked_to([cls.hidden.unique_id, _CONFIG_OUTPUT], cls.hidden.prompt)
            # Parallel Text Encoder starts the ranks itself, if its encoder is large enough.
            if users - {"BlockstrideTextEncoder"}:
                pool.start_early(config)
            return io.NodeOutput(_NoModel(), config)
        reporter = Reporter("Parallel Config", cls.hidden.unique_id, live=True)
        return io.NodeOutput(with_ranks(model, config, reporter), config)
