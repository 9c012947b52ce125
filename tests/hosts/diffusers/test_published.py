"""On published, trained weights, which are downloaded once."""

import os
import re
import subprocess
import sys

import diffusers
import pytest
import torch
from PIL import Image

import blockstride
from blockstride.core.base.metrics import psnr
from blockstride.demo import published, real
from blockstride.demo.pictures import psnr as picture_psnr
from blockstride.demo.server import Server
from blockstride.dev import ROOT


@pytest.fixture(scope="module")
def unet():
    return diffusers.UNet2DModel.from_pretrained(published.UNET).requires_grad_(False)


def sample(unet, scheduler, steps, **options):
    """Returns the picture and the number of model calls."""
    generator, calls = torch.Generator().manual_seed(11), []
    scheduler.set_timesteps(steps)
    x = torch.randn(1, 3, 32, 32, generator=generator) * scheduler.init_noise_sigma
    with unet.conv_in.register_forward_hook(lambda *_: calls.append(1)):
        for timestep in scheduler.timesteps:
            x = scheduler.step(
                unet(scheduler.scale_model_input(x, timestep), timestep)[0], timestep, x, **options
            )[0]
    return x.clamp(-1, 1), len(calls)


@pytest.mark.long(unless=["DDIM-5"])
@pytest.mark.parametrize(("name", "lead"), [("EulerDiscrete", 10), ("DDIM", 5)])
def test_the_library_beats_as_few_steps(unet, name, lead):
    scheduler = getattr(diffusers, f"{name}Scheduler")()
    plain, _ = sample(unet, scheduler, 24)
    blockstride.enable_cache(unet, speedup=2, scheduler=scheduler)
    cached, calls = sample(unet, scheduler, 24)
    blockstride.disable(unet)
    assert calls in (12, 13)
    assert psnr(cached, plain, 2) > psnr(sample(unet, scheduler, calls)[0], plain, 2) + lead


def test_ddim_with_eta_is_told_that_it_adds_noise(unet):
    blockstride.enable_cache(unet, speedup=2, scheduler=(scheduler := diffusers.DDIMScheduler()))
    sample(unet, scheduler, 8, eta=1.0)
    notices = blockstride.report(unet)["cache"]["notices"]
    blockstride.disable(unet)
    assert any("adds fresh noise" in notice for notice in notices)


@pytest.mark.slow(unless=["0.0-8-14"])
@pytest.mark.parametrize(("eta", "fewest", "most"), [(0.0, 8, 14), (1.0, 18, 24)])
def test_close_sees_whether_a_scheduler_adds_noise(unet, eta, fewest, most):
    scheduler = diffusers.DDIMScheduler()
    plain, _ = sample(unet, scheduler, 24, eta=eta, generator=torch.Generator().manual_seed(1))
    blockstride.accelerate(unet, scheduler=scheduler)
    close, calls = sample(unet, scheduler, 24, eta=eta, generator=torch.Generator().manual_seed(1))
    report = blockstride.report(unet)["accelerate"]
    blockstride.disable(unet)
    assert psnr(close, plain, 2) > 35
    assert fewest <= calls == report["computed_calls"] <= most
    assert report["adds_noise"] == bool(eta)


def test_close_holds_under_guidance_whose_two_sides_are_one_batch(unet):
    """The negative is the same model, looking at the picture in a mirror."""

    def guided(scheduler):
        scheduler.set_timesteps(20)
        x = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(11))
        for timestep in scheduler.timesteps:
            positive, mirrored = unet(torch.cat([x, x.flip(-1)]), timestep)[0].chunk(2)
            negative = mirrored.flip(-1)
            x = scheduler.step(negative + 4 * (positive - negative), timestep, x)[0]
        return x.clamp(-1, 1)

    scheduler = diffusers.DDIMScheduler()
    plain = guided(scheduler)
    blockstride.accelerate(unet, scheduler=scheduler)
    close = guided(scheduler)
    report = blockstride.report(unet)["accelerate"]
    blockstride.disable(unet)
    assert report["speedup"] > 1
    assert psnr(close, plain, 2) > 30


def test_the_demos_loader_gives_the_model_that_diffusers_does(unet):
    from blockstride.demo.pack import load

    ours, x, timestep = (
        load(str(published.fetch(published.UNET))),
        torch.randn(1, 3, 32, 32),
        torch.tensor([400.0]),
    )
    assert (ours.model.diffusion_model(x, timestep) - unet(x, timestep)[0]).abs().max() < 1e-4


@pytest.mark.long
def test_the_demo_in_comfyui_beats_as_few_steps_and_is_exact_on_ranks(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(real, "_BATCH", 2)
    monkeypatch.setattr(real, "_STEPS", 20)
    flags, packs = ["--cpu", *real.model_paths(tmp_path)], {"blockstride": ROOT, "ddpm": real.PACK}
    picture = real.opened(ROOT / "docs/canvas.png").resize((64, 72))
    with Server(tmp_path, flags, packs, {"OMP_NUM_THREADS": "1"}) as server:
        plain, cached, fewer, spread = real.compare_sampler(
            server, "cpu,cpu", *real.SAMPLERS[2]
        ).values()
        _, decoded, in_bands = real.compare_vae(server, "cpu,cpu", picture).values()
    assert 100 > picture_psnr(cached, plain) > max(32, picture_psnr(fewer, plain) + 10)
    assert min(picture_psnr(spread, plain), picture_psnr(in_bands, decoded)) > 55
    assert re.search(
        "two ranks .* data 2 on cpu, cpu.*two ranks .* 2 exact bands",
        capsys.readouterr().out,
        re.DOTALL,
    )


@pytest.mark.slow
def test_the_demo_says_what_it_needs_without_a_network_and_names_a_bad_picture(tmp_path):
    def demo(picture):
        env = {
            **os.environ,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "1",
        }
        command = sys.executable, ROOT / "dev.py", "demo", "--real", "--picture", picture
        done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=tmp_path)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        return done.stderr

    Image.new("P", (9, 5)).save(tmp_path / "small.gif")
    assert f"{published.UNET} (143 MB) from huggingface.co" in demo("small.gif")
    assert "none.png can't be read as a picture" in demo("none.png")
