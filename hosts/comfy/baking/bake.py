"""Bakes a model, or finds its baked file, and says what came of that."""

import errno
import logging
import time
import weakref
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.utils import ProgressBar
from torch import nn

from ....core.base.errors import CannotBake
from ....core.base.notices import Notice, Report
from ....core.base.wording import counted, size
from ....core.policy.baking import INT8, PRECISIONS, choose_precision
from ....core.session import failures
from ....core.storage.file_cache import CachedFile, FileCache
from ....core.workers import settings
from ..install.paths import parse_folder
from ..models.patches import BYPASS
from ..ranks.pool import poll
from ..report import Reporter
from . import advice, candidate, int8, timing
from .folding import NETWORK, Folding, divide_patches, is_replaced
from .hook_loras import allow_hook_loras
from .loading import load_baked
from .recipe import Recipe, make_recipe
from .transplant import check_transplant, transplant
from .writing import write_model

_files_in_use: weakref.WeakKeyDictionary[nn.Module, Path] = weakref.WeakKeyDictionary()


class _Outcome(NamedTuple):
    model: ModelPatcher
    report: Report


def baked_folder() -> Path:
    """Return the folder of the baked files."""
    chosen = settings.read_variable("BAKE_FOLDER")
    folder = parse_folder(chosen) if chosen else Path(folder_paths.models_dir, "blockstride_baked")
    return folder.absolute()


def bake(patcher: ModelPatcher, precision: str, reporter: Reporter) -> ModelPatcher:
    """Return the model on a baked file. If that fails in any way, return the model as it is."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision[:40]!r}. Choose auto, int8 or same.")
    cache = FileCache(baked_folder(), settings.bake_limit_gb() << 30, poll)
    start = time.perf_counter()
    try:
        model, report = _bake(patcher, precision, cache, reporter)
    except Exception as error:
        logging.debug("Blockstride could not bake a model.", exc_info=True)
        model = patcher
        report = Report("not baked", [_notice_of(error)], {"file": None})
    advice.has_been_baked(model.model)
    reporter.say(*report, time.perf_counter() - start)
    return model


def _notice_of(error: Exception) -> Notice:
    if isinstance(error, CannotBake):
        code, reason = error.code, str(error)
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        code, reason = "bake_disk_full", f"the disk of {baked_folder()} has no room for it"
    else:
        code, reason = "bake_failed", f"baking failed ({failures.describe(error)})"
    return Notice(code, f"The model and its LoRAs run as usual, because {reason}.")


def _bake(patcher: ModelPatcher, precision: str, cache: FileCache, reporter: Reporter) -> _Outcome:
    candidate.check_loader(patcher)
    # While a model is loaded, its weights and modules are those of whichever clone ran last.
    model_management.unload_model_and_clones(patcher, False, all_devices=True)
    folding = divide_patches(patcher)
    layers = _layers_for_int8(patcher, folding)
    working_bytes = max(map(timing.needed_bytes, layers.values()), default=0)
    model_management.free_memory(working_bytes, patcher.load_device)

    described = candidate.describe(patcher, layers)
    choice = choose_precision(precision, described)
    in_int8 = choice.precision == INT8
    figures: dict[str, Any] = {"precision": choice.precision, "reason": choice.reason, "file": None}
    if not in_int8 and not folding.folded:
        return _Outcome(patcher, Report("found no LoRA to bake in", _left_over(patcher), figures))

    check_transplant(patcher)
    recipe = make_recipe(patcher, folding, tuple(layers) if in_int8 else ())
    expected_bytes = described.int8_bytes if in_int8 else described.model_bytes
    model, file = _load_baked(patcher, recipe, cache, int(expected_bytes))
    allow_hook_loras(model, str(file.path), _loader_options(patcher, file), reporter)
    figures |= file.facts
    figures |= {"file": str(file.path), "written": file.is_new, "folded": len(folding.folded)}
    return _Outcome(model, Report(_summary(recipe, file), _left_over(model), figures))


def _layers_for_int8(patcher: ModelPatcher, folding: Folding) -> dict[str, nn.Module]:
    """Return the suitable layers, but none that is patched later, which is slower in int8."""
    patched_later = {*folding.left, *patcher.weight_wrapper_patches}
    keys = {
        path: f"{NETWORK}{path}.weight"
        for path in int8.suitable_layers(patcher.model.diffusion_model)
    }
    return {
        path: patcher.model.diffusion_model.get_submodule(path)
        for path, key in keys.items()
        if key not in patched_later and not is_replaced(patcher, key)
    }


def _load_baked(
    patcher: ModelPatcher, recipe: Recipe, cache: FileCache, expected_bytes: int
) -> tuple[ModelPatcher, CachedFile]:
    progress_bar = ProgressBar(len(recipe.inputs) + len(recipe.tensors))

    def advance(tensor_count: int) -> None:
        poll()
        progress_bar.update(tensor_count)

    key = recipe.key(advance)
    write = partial(write_model, patcher, recipe, advance)
    file = cache.get(key, expected_bytes, write, set(_files_in_use.values()))
    try:
        options = _loader_options(patcher, file)
        loaded = load_baked(str(file.path), options, disable_dynamic=not patcher.is_dynamic())
        model = transplant(patcher, loaded, recipe.folding.left).patcher
    except CannotBake:
        cache.discard(key)
        raise
    _files_in_use[model.model] = file.path
    return model, file


def _loader_options(patcher: ModelPatcher, file: CachedFile) -> dict[str, Any]:
    """Return the options that keep the dtype which the user's own loader has chosen."""
    model = patcher.model
    if file.facts["int8_layers"]:  # its other layers must not be rounded to fp8
        return {"dtype": model.get_dtype_inference()}
    uses_fp8_kernels = model.model_config.optimizations.get("fp8", False)
    return {"dtype": model.get_dtype(), "fp8_optimizations": uses_fp8_kernels}


def _summary(recipe: Recipe, file: CachedFile) -> str:
    contents = []
    if recipe.folding.folded:
        contents.append(f"LoRAs folded into {counted(len(recipe.folding.folded), 'weight')}")
    if recipe.int8_layers:
        total = counted(len(recipe.int8_layers), "layer")
        contents.append(f"{file.facts['int8_layers']} of {total} in int8")
    verb = "wrote" if file.is_new else "reused"
    return f"{verb} a file of {size(file.path.stat().st_size)}, with {' and '.join(contents)}"


def _left_over(patcher: ModelPatcher) -> list[Notice]:
    """Return a notice for each kind of weight patch that is still applied while sampling."""
    kinds = {
        "A bypass LoRA": patcher.injections.get(BYPASS),
        "A hook LoRA": patcher.hook_patches,
        "A patch that may vary, or that resizes or replaces a layer,": (
            patcher.patches or patcher.weight_wrapper_patches
        ),
    }
    return [
        Notice("bake_patch_left", f"{kind} can't be baked, and is applied as usual.")
        for kind, patches in kinds.items()
        if patches
    ]
