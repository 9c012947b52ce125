"""Parallel Upscale Model under ComfyUI's own node, in this process."""

import pytest
import torch
from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel, UpscaleModelLoader

from blockstride.core.comm.parallel_config import ParallelConfig
from blockstride.hosts.comfy.report import Reporter
from blockstride.hosts.comfy.stages.upscale import parallel_model
from blockstride.hosts.comfy.stages.upscale.settings import Settings
from blockstride.testbed import models


@pytest.fixture
def stock(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    models.upscaler(path, "Compact", num_feat=8, num_conv=2, upscale=2)
    monkeypatch.setattr("folder_paths.get_full_path_or_raise", lambda kind, name: str(path))
    return UpscaleModelLoader.execute(path.name)[0]


def wrapped(stock, precision):
    settings = Settings(ParallelConfig(), precision, Reporter("", None))
    return parallel_model.with_lookahead(stock, settings)


@pytest.mark.parametrize(("precision", "waves"), [("full", 1), ("half", 4)])
def test_a_long_clip_is_looked_at_once_for_each_wave(stock, monkeypatch, precision, waves):
    looks = []
    tiles_from = parallel_model.tiles_from
    monkeypatch.setattr(parallel_model, "tiles_from", lambda t: looks.append(1) or tiles_from(t))
    clip = torch.rand(40, 8, 8, 3)
    monkeypatch.setattr(parallel_model, "_WAVE_BYTES", 10 * 4 * clip[0].nbytes)
    (result,) = ImageUpscaleWithModel.execute(wrapped(stock, precision), clip)
    assert len(looks) == waves
    assert torch.allclose(result, ImageUpscaleWithModel.execute(stock, clip)[0], atol=2 / 255)


def test_a_frame_that_changes_after_it_was_computed_ahead_is_computed_again(stock):
    model = wrapped(stock, "half")
    frames = torch.rand(3, 3, 8, 8)
    model(frames[:1])
    frames[1] = 1 - frames[1]
    assert torch.allclose(model(frames[1:2]), stock(frames[1:2]), atol=2 / 255)
