import pytest
import torch
from kornia import metrics

from blockstride.demo.server import Failed
from blockstride.testbed.graph import Graph


def compare(comfy, frames=3, video=False, **inputs):
    """Noise against a blur of it. Returns the report, the difference and both inputs."""
    graph = Graph()
    plain = graph.pixels(frames, 24, 32)
    both = {
        "plain": plain,
        "accelerated": graph.add("ImageBlur", image=plain, blur_radius=1, sigma=0.5),
    }
    given = {
        name: graph.add("CreateVideo", images=one, fps=8) if video else one
        for name, one in both.items()
    }
    for value in (graph.add("BlockstrideCompare", **given, **inputs), *both.values()):
        graph.add("RigSave", value=value)
    outputs = comfy.server.run(graph.nodes).outputs
    saved = [torch.load(outputs[f"RigSave{count}"]["saved"][0]) for count in ("", 2, 3)]
    return outputs["BlockstrideCompare"]["blockstride"][-1], *saved


@pytest.mark.parametrize("video", [False, True])
def test_the_scores_are_those_of_another_library(comfy, video):
    report, difference, plain, other = compare(comfy, video=video, gain=2)
    likeness = metrics.ssim(plain.movedim(-1, 1), other.movedim(-1, 1), 11, padding="valid").mean(
        (1, 2, 3)
    )
    assert report["ssim_by_frame"] == pytest.approx(likeness.tolist(), abs=1e-4)
    assert report["psnr_by_frame"] == pytest.approx(
        [metrics.psnr(*pair, 1.0).item() for pair in zip(plain, other, strict=True)]
    )
    assert 0.1 < report["ssim"] < 0.99
    assert torch.allclose(difference[..., 0], (2 * (plain - other).abs().amax(-1)).clamp(max=1))


def test_a_long_video_is_scored_whole_and_shown_in_part_with_its_worst_frame(comfy):
    report, *_ = compare(comfy, 200)
    shown = [one["frame"] for one in report["shown"]]
    assert (len(report["psnr_by_frame"]), shown[0], shown[-1]) == (200, 0, 199)
    assert len(shown) <= 49
    assert report["psnr_by_frame"].index(min(report["psnr_by_frame"])) in shown


def test_equal_results_are_called_identical_and_unlike_sizes_are_named(comfy):
    def run(*shape):
        graph = Graph()
        graph.add(
            "BlockstrideCompare", plain=graph.pixels(2, 8, 4), accelerated=graph.pixels(*shape)
        )
        return comfy.server.run(graph.nodes).reports()["BlockstrideCompare"]

    assert run(2, 8, 4)["summary"] == "identical"
    with pytest.raises(
        Failed, match="plain has 2 frames of 4x8, and accelerated has 1 frame of 4x8"
    ):
        run(1, 8, 4)
