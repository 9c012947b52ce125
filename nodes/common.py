"""What several nodes share: their menus, some inputs, and the schema of a node on a model."""

from collections.abc import Sequence

from comfy_api.latest import io

from ..core.comm.parallel_config import ParallelConfig
from ..core.optimizations.fast_attention.settings import FastAttentionSettings
from ..core.optimizations.step_cache.auto_cache import AutoCacheSettings
from ..hosts.comfy.tuning import plan_files

MAIN_MENU = "Blockstride"
ADVANCED_MENU = "Blockstride/advanced"
MODEL_OUTPUT_TOOLTIP = "Link it to the sampler or guider."
MAX_SEED = 2**64 - 1
Config = io.Custom("PARALLEL_CONFIG")
"""The type of link from Parallel Config to the other parallel nodes."""
EVERY_GPU = ParallelConfig()


def config_input(
    tooltip: str = "Gives the devices. Without one, every GPU may be used.",
) -> io.Input:
    return Config.Input("config", optional=True, tooltip=tooltip)


def memory_input() -> io.Input:
    return io.Float.Input(
        "memory_gb",
        default=FastAttentionSettings.memory_gb,
        min=0.0,
        max=4096.0,
        step=0.05,
        round=0.01,
        optional=True,
        tooltip=(
            "For windows, the most memory to use. Blocks for which there is no room attend in full."
        ),
    )


def speedup_input() -> io.Input:
    return io.Float.Input(
        "speedup",
        default=AutoCacheSettings().speedup,
        min=1.0,
        max=20.0,
        step=0.05,
        round=0.01,
        optional=True,
        tooltip=(
            "How many times faster to sample. Start with 2, or with 1.5 under 16 steps. 1 skips "
            "nothing."
        ),
    )


def plan_fingerprint(plan: object) -> str:
    """Return what tells ComfyUI to run a node again, since a saved plan may change
    under its name.
    """
    try:
        return plan_files.text_of(plan) if isinstance(plan, str) else ""
    except (ValueError, OSError):  # the node itself reports that
        return ""


def model_node_schema(
    name: str,
    title: str,
    description: str,
    widgets: list[io.Input],
    aliases: Sequence[str] = (),
    menu: str = ADVANCED_MENU,
    model_tooltip: str = "From any model loader. It may come before or after LoRAs.",
) -> io.Schema:
    """Return the schema of a node that takes a model and gives one.

    Its id is `Blockstride` and `name`.
    """
    return io.Schema(
        node_id=f"Blockstride{name}",
        display_name=title,
        category=menu,
        search_aliases=list(aliases),
        description=description,
        inputs=[
            io.Model.Input("model", tooltip=model_tooltip),
            *widgets,
        ],
        outputs=[io.Model.Output(tooltip=MODEL_OUTPUT_TOOLTIP)],
        hidden=[io.Hidden.unique_id],
        not_idempotent=True,
    )
