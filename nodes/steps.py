"""The nodes that make each step cheaper."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..core.attention.sparse import SparseSettings
from ..core.models.compiled import SIZE_MODES, CompileSettings
from ..core.optimizations.fast_attention.settings import METHODS, STORES, FastAttentionSettings
from ..hosts.comfy.models import backends
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.tuning import plan_files
from .common import memory_input, model_node_schema, plan_fingerprint


class ApplyFastAttention(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        widgets = [
            io.String.Input(
                "plan",
                default="",
                optional=True,
                tooltip=(
                    "For windows, optional: link or paste a plan from Calibrate Attention, or "
                    "type its name."
                ),
            ),
            memory_input(),
            io.Combo.Input(
                "store",
                options=list(STORES),
                default="auto",
                optional=True,
                advanced=True,
                tooltip=(
                    "Where stored values wait. auto uses RAM if they would take over a fifth of "
                    "the VRAM."
                ),
            ),
            io.Combo.Input(
                "method",
                options=list(METHODS),
                default=METHODS[0],
                optional=True,
                tooltip=(
                    "Choose adaptive for video in few steps: it needs no plan and no extra VRAM."
                ),
            ),
            io.Float.Input(
                "keep",
                default=SparseSettings.keep,
                min=0.02,
                max=1.0,
                step=0.005,
                round=0.001,
                optional=True,
                tooltip=(
                    "For adaptive, the share of the attention to compute. Lower is faster, and 1 "
                    "changes nothing."
                ),
            ),
        ]
        description = (
            "Makes each step of a long video faster, by computing only part of its attention."
        )
        return model_node_schema(
            "FastAttention", "Apply Fast Attention", description, widgets, ["sparse attention"]
        )

    @classmethod
    def fingerprint_inputs(cls, plan: object = "", **inputs: Any) -> str:
        return plan_fingerprint(plan)

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        plan: str = "",
        memory_gb: float = FastAttentionSettings.memory_gb,
        store: str = "auto",
        method: str = METHODS[0],
        keep: float = SparseSettings.keep,
    ) -> io.NodeOutput:
        from ..core.optimizations.fast_attention.config import fast_attention_config
        from ..hosts.comfy.sampling.requests import with_optimization

        optimization, settings = fast_attention_config(
            method, keep, plan_files.text_of(plan), memory_gb, store
        )
        reporter = Reporter("Fast Attention", cls.hidden.unique_id)
        return io.NodeOutput(with_optimization(model, optimization, settings, reporter))


class AttentionBackend(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = (
            "pytorch is SDPA. One that this machine lacks gives a notice, and ComfyUI's own "
            "choice is used."
        )
        backend = io.Combo.Input(
            "backend", options=backends.names(), default="pytorch", optional=True, tooltip=tooltip
        )
        description = "Chooses the attention kernel for this model, on every GPU that runs it."
        return model_node_schema(
            "AttentionBackend", "Attention Backend", description, [backend], ["sage", "flash"]
        )

    @classmethod
    def validate_inputs(cls, backend: object = None) -> bool:
        """Replace ComfyUI's check against the list, which lacks what other machines' packs
        register.
        """
        return True

    @classmethod
    def execute(cls, model: ModelPatcher, backend: object = "pytorch") -> io.NodeOutput:
        from ..core.optimizations.backend import Backend
        from ..hosts.comfy.sampling.requests import with_optimization

        reporter = Reporter("Attention Backend", cls.hidden.unique_id)
        return io.NodeOutput(with_optimization(model, Backend, str(backend), reporter))


class CompileBlocks(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        widgets = [
            io.String.Input(
                "backend",
                default="inductor",
                optional=True,
                tooltip="Any backend of torch.compile.",
            ),
            io.Combo.Input(
                "sizes",
                options=list(SIZE_MODES),
                default="auto",
                optional=True,
                advanced=True,
                tooltip=(
                    "fixed compiles for each size. variable compiles for all. auto does so once "
                    "a size changes."
                ),
            ),
            io.Boolean.Input(
                "autotune",
                default=False,
                optional=True,
                advanced=True,
                tooltip="Lets inductor try out matrix kernels, which takes much longer.",
            ),
        ]
        description = "Compiles the model block by block, so that one graph serves all like blocks."
        return model_node_schema("Compile", "Compile Blocks", description, widgets)

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        backend: str = "inductor",
        sizes: str = "auto",
        autotune: bool = False,
    ) -> io.NodeOutput:
        from ..core.optimizations.compilation import Compilation
        from ..hosts.comfy.sampling.requests import with_optimization

        settings = CompileSettings.typed(backend, sizes, autotune)
        reporter = Reporter("Compile Blocks", cls.hidden.unique_id)
        return io.NodeOutput(with_optimization(model, Compilation, settings, reporter))
