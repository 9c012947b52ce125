"""What a node writes to a model's weights is an edit, and what ComfyUI patches in is none."""

import pytest
import torch
from comfy.model_patcher import ModelPatcher
from execution import CacheEntry
from torch import nn

from blockstride.hosts.comfy.queue.graph import Graph, Kind, Link, Node
from blockstride.hosts.comfy.queue.weight_edits import WeightEdits

CPU = torch.device("cpu")
LOADER = Node("loader", "Loader", "Loader", Kind.FUNCTION, True, (), "", ("MODEL",))
PATCH = Node(
    "patch", "Patch", "Patch", Kind.FOREIGN, False, (Link("loader", 0, "MODEL"),), "", ("MODEL",)
)


@pytest.fixture
def patcher():
    model = nn.Sequential(nn.Linear(8, 8), nn.Conv2d(2, 4, 3), nn.BatchNorm1d(4))
    return ModelPatcher(model, CPU, CPU)


def editors_during(action, patcher):
    edits = WeightEdits()
    graph = Graph({"loader": LOADER, "patch": PATCH}, ["patch"])
    edits.begin_node(graph, "patch", {"loader": CacheEntry(ui=None, outputs=[[patcher]])}.get)
    action()
    return edits.finish()


@pytest.mark.parametrize("index", range(3))
def test_a_scaled_weight_is_an_edit(patcher, index):
    assert editors_during(lambda: patcher.model[index].weight.data.mul_(1.01), patcher) == [PATCH]


def test_a_replaced_layer_is_an_edit(patcher):
    def replace():
        patcher.model[0] = nn.Linear(8, 8)

    assert editors_during(replace, patcher) == [PATCH]


def test_loading_and_unloading_a_clone_with_patches_is_no_edit(patcher):
    clone = patcher.clone()
    clone.add_patches({"0.weight": (torch.ones(8, 8),)})
    clone.add_object_patch("1", nn.Conv2d(2, 4, 3))
    original = patcher.model[0].weight.clone()

    assert editors_during(lambda: clone.patch_model(CPU), patcher) == []
    assert torch.allclose(patcher.model[0].weight, original + 1)
    assert editors_during(lambda: clone.unpatch_model(CPU), patcher) == []
    assert torch.equal(patcher.model[0].weight, original)
