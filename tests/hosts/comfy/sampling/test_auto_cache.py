import pytest
import torch

from blockstride.testbed.miniatures import MINIATURES

DEMO = "blockstride_demo_transformer"
SHIFT = "ModelSamplingSD3", {"shift": 3.0}


def auto(speedup=2.0):
    return "AutoCache", {"speedup": speedup}


@pytest.mark.long(unless=["2.0-rough", "3.0-trained_flux", "3.0-rough"])
@pytest.mark.slow(unless=["3.0-rough"])
@pytest.mark.parametrize("name", [DEMO, "trained_flux", "rough"])
@pytest.mark.parametrize("speedup", [2.0, 3.0])
def test_it_gives_the_speedup_and_beats_as_few_steps_where_the_model_can_be_forecast(
    comfy, watch, name, speedup
):
    flux = name == "trained_flux"
    seen, settings = watch(), {"cfg": 1.0, "steps": 28, "shape": (6, 16, *[1] * (not flux), 16, 16)}
    shift = (
        ("ModelSamplingAuraFlow", SHIFT[1]) if flux else SHIFT
    )  # Flux takes sigma itself as its timestep
    plain, cached = (
        comfy.sample(name, shift, *steps, **settings)
        for steps in ([], [auto(speedup), seen.model()])
    )
    computed = len(seen.calls())
    assert 28 / computed == pytest.approx(speedup, rel=0.1)
    assert len(cached.report("AutoCache")["skipped_steps"]) == 28 - computed
    fewer = comfy.sample(name, shift, **settings | {"steps": computed})
    assert 0 < cached.error(plain) < (1 if name == "rough" else 0.25) * fewer.error(plain)


def test_a_rough_stretch_gets_more_computed_steps(comfy, watch):
    def in_the_swing(name):
        seen = watch()
        comfy.sample(name, SHIFT, auto(3.0), seen.model(), cfg=1.0, steps=50)
        return sum(0.6 < call["sigma"] < 0.9 for call in seen.calls())

    assert in_the_swing("rough") > in_the_swing(DEMO)


def test_a_speedup_of_one_is_bit_identical(comfy):
    assert torch.equal(
        comfy.sample("wan", auto(1.0), steps=8).value, comfy.sample("wan", steps=8).value
    )


@pytest.mark.parametrize(("steps", "computed"), [(1, 1), (2, 2), (3, 3), (4, 3)])
def test_a_request_that_cannot_be_met_skips_less_and_names_what_helps(
    comfy, watch, steps, computed
):
    seen = watch()
    run = comfy.sample(DEMO, auto(3.0), seen.model(), cfg=1.0, steps=steps)
    assert len(seen.calls()) == computed
    assert "speedup_out_of_reach" in run.codes("AutoCache")
    assert "Parallel Config" in run.notices("AutoCache")
    assert torch.equal(run.value, comfy.sample(DEMO, cfg=1.0, steps=steps).value) == (
        steps == computed
    )


@pytest.mark.parametrize("scheduler", ["karras", "normal"])
def test_it_works_on_a_unet(comfy, watch, scheduler):
    seen, settings = watch(), {"cfg": 1.0, "steps": 20, "scheduler": scheduler}
    cached, plain = (
        comfy.sample("SmallUNet", auto(), seen.model(), **settings),
        comfy.sample("SmallUNet", **settings),
    )
    assert len(seen.calls()) in (10, 11)
    assert 0 < cached.error(plain) < 0.02


@pytest.mark.long(
    unless=["minimax", "ltx", "wan_t2v", "wan_5b", "qwen21", "mage", "sd35", "pixart", "ernie"]
)
@pytest.mark.slow(unless=["ltx", "mage", "sd35"])
@pytest.mark.parametrize("name", MINIATURES)
def test_it_works_on_every_family(comfy, watch, name):
    seen = watch()
    cached = comfy.scene(name, None, auto(), seen.model(), cfg=1.0, steps=8)
    assert len(seen.calls()) == 4
    plain, fewer = (comfy.scene(name, None, cfg=1.0, steps=steps) for steps in (8, 4))
    assert 0 < cached.error(plain) < fewer.error(plain)
    assert len(cached.report("AutoCache")["skipped_steps"]) == 4


def test_it_is_the_same_on_ranks_which_are_not_called_for_a_skipped_step(comfy):
    comfy.on_ranks(lambda *steps: comfy.workflow("wan", auto(), *steps, steps=8))
    assert (
        comfy.sample("wan", comfy.parallel(2), auto(), steps=8, cfg=1.0).report("ParallelConfig")[
            "calls"
        ]
        == 4
    )


def test_the_step_at_which_guidance_changes_is_computed(comfy, watch):
    whole, seen, off = (
        watch(),
        watch(),
        ("CFGOverride", {"cfg": 1.0, "start_percent": 0.52, "end_percent": 1.0}),
    )
    comfy.sample(DEMO, off, whole.model(), steps=20)
    comfy.sample(DEMO, auto(), off, seen.model(), steps=20)
    first_unguided = next(call["sigma"] for call in whole.calls() if call["branches"] == 1)
    assert next(call["sigma"] for call in seen.calls() if call["branches"] == 1) == first_unguided
    assert len(seen.calls()) in (10, 11)


def test_an_inpainting_mask_keeps_what_it_covers_and_the_rest_stays_close(comfy):
    def inpaint(*steps, count=12):
        graph = comfy.workflow(DEMO, *steps, steps=count, cfg=1.0)
        start = graph.latent(1, 16, 1, 16, 16, scale=1.0)
        covered = graph.add("SolidMask", value=0.0, width=128, height=128)
        top_half = graph.add("SolidMask", value=1.0, width=128, height=64)
        mask = graph.add(
            "MaskComposite", destination=covered, source=top_half, x=0, y=0, operation="add"
        )
        masked = graph.add("SetLatentNoiseMask", samples=start, mask=mask)
        graph.nodes["KSampler"]["inputs"]["latent_image"] = masked
        return comfy.run(graph)

    cached = inpaint(auto())
    plain = inpaint()
    fewer = inpaint(count=cached.report("AutoCache")["computed_calls"])
    assert cached.report("AutoCache")["speedup"] > 1.8
    assert (cached.value - plain.value)[..., 9:, :].abs().max() < 1e-4
    assert 0 < cached.error(plain) < 0.2 * fewer.error(plain)
