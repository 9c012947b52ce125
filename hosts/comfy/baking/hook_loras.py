"""Samples with plain weights under hook LoRAs, which ComfyUI can't apply to quantised ones."""

from contextlib import ExitStack
from typing import Any

from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....core.base.notices import Notice
from ....core.base.quantization import quantization_format
from ..report import Reporter
from .loading import load_dequantized
from .transplant import transplant

_KEY = "blockstride_bake"
_NOTICE = Notice(
    "bake_hook_lora",
    "ComfyUI can't apply a hook LoRA to int8, so this sampler ran on the baked weights at their "
    "full size. Set precision to same for this workflow.",
)


class _HookLoraWrapper:
    """The OUTER_SAMPLE wrapper of one baked model."""

    def __init__(self, path: str, options: dict[str, Any], reporter: Reporter) -> None:
        self._path = path
        self._options = options
        self._reporter = reporter
        self._dequantized: ModelPatcher | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_HookLoraWrapper":
        return self

    def __call__(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        patcher = guider.model_patcher
        if not any(patcher.hook_patches.values()):
            return executor(*args, **kwargs)

        # While it is loaded, its modules have the patches of whichever clone ran last.
        model_management.unload_model_and_clones(patcher, False, all_devices=True)
        if self._dequantized is None:
            self._dequantized = load_dequantized(self._path, self._options, disable_dynamic=True)
        moved = transplant(patcher, self._dequantized, patcher.patches, guider.model_options)
        self._reporter.say("not in int8", [_NOTICE], {"file": self._path})
        with ExitStack() as stack:
            restored = {"model_patcher": patcher, "model_options": guider.model_options}
            stack.callback(vars(guider).update, restored)
            guider.model_patcher = moved.patcher
            guider.model_options = moved.options
            return executor(*args, **kwargs)


def allow_hook_loras(
    patcher: ModelPatcher, path: str, options: dict[str, Any], reporter: Reporter
) -> None:
    """Give a quantised model the wrapper, in place of that of an earlier Bake Model.

    It goes before all others, since those must see the model that really runs.
    """
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _KEY)
    if not any(map(quantization_format, patcher.model.modules())):
        return
    others = patcher.wrappers.get(WrappersMP.OUTER_SAMPLE, {})
    wrapper = _HookLoraWrapper(path, options, reporter)
    patcher.wrappers[WrappersMP.OUTER_SAMPLE] = {_KEY: [wrapper], **others}
