"""All that goes into a baked file, and the key that stands for it."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
from comfy import model_detection
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ....core.base.errors import CannotBake
from ....core.base.torch_private import tree_leaves, tree_map_only
from ....core.patches.weights import digests
from ....core.storage.file_cache import KEY_LENGTH
from ..compat import QUANTIZATION_METADATA
from .folding import Folding

_VERSION = 1
"""Raise it when the same recipe would give another file."""
_MARKERS = (
    *("v_pred", "ztsnr"),
    *("edm_mean", "edm_std", "edm_vpred.sigma_max", "edm_vpred.sigma_min"),
)
"""The entries by which a checkpoint tells ComfyUI what its model predicts."""
_TENSORS_AT_ONCE = 32


@dataclass(frozen=True)
class Recipe:
    tensors: Mapping[str, Tensor]
    """The file's entries before baking. They are the model's own, and no copies."""
    metadata: dict[str, str]
    folding: Folding
    int8_layers: tuple[str, ...]
    """The paths of the layers that go into int8, unless they suffer from it."""

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor that the file depends on."""
        return [leaf for leaf in tree_leaves(self._description) if isinstance(leaf, Tensor)]

    def key(self, advance: Callable[[int], None]) -> str:
        """Return a digest of all the recipe's bytes. `advance` is told of the tensors read."""
        inputs = self.inputs
        digest_by_id: dict[int, Hashable] = {}
        for start in range(0, len(inputs), _TENSORS_AT_ONCE):
            batch = inputs[start : start + _TENSORS_AT_ONCE]
            digest_by_id.update(zip(map(id, batch), digests(batch), strict=True))
            advance(len(batch))
        contents = tree_map_only(Tensor, lambda tensor: digest_by_id[id(tensor)], self._description)
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:KEY_LENGTH]

    @property
    def _description(self) -> list[Any]:
        metadata = sorted(self.metadata.items())
        return [_VERSION, dict(self.tensors), metadata, self.folding.description, self.int8_layers]


def make_recipe(patcher: ModelPatcher, folding: Folding, int8_layers: tuple[str, ...]) -> Recipe:
    """Return the recipe for a model that is not loaded, or raise `CannotBake`."""
    tensors = dict(patcher.model.diffusion_model.state_dict())
    metadata = {}
    for path in _source_files(patcher):
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = dict(file.metadata() or {})
            names = set(file.keys())
            tensors |= {name: file.get_tensor(name) for name in _MARKERS if name in names}
    metadata.pop(QUANTIZATION_METADATA, None)

    detected = model_detection.model_config_from_unet(dict(tensors), "", metadata=metadata)
    if type(detected) is not type(patcher.model.model_config):
        raise not_read_back()
    return Recipe(tensors, metadata, folding, int8_layers)


def not_read_back() -> CannotBake:
    """Return the error for a model that would be another one after saving and loading."""
    return CannotBake("bake_not_read_back", "ComfyUI's loader would not read it back as it is now")


def _source_files(patcher: ModelPatcher) -> list[str]:
    """Return the safetensors file that the model was loaded from, if that is known."""
    _, arguments, *_ = patcher.cached_patcher_init or (None, ())
    paths = [argument for argument in arguments[:1] if isinstance(argument, str)]
    return [path for path in paths if path.lower().endswith((".safetensors", ".sft"))]
