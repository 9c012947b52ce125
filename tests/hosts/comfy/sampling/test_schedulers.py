"""Auto Cache under ComfyUI's schedulers and samplers, on a model whose answers are exact: a mixture
of Gaussians.
"""

from types import SimpleNamespace

import pytest
import torch
from comfy import model_sampling, samplers
from comfy.k_diffusion import sampling

from blockstride.core.base.plan_format import SamplingSetup
from blockstride.core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from blockstride.hosts.comfy.tuning.schedules import thinned

MEANS, SPREADS = (
    torch.randn(3, 1, 1, 1, generator=torch.Generator().manual_seed(0)) / 2,
    torch.tensor([0.2, 0.4, 0.6]),
)


def counting(kind):
    if kind == "flow":
        counts = type(
            "Flow", (model_sampling.ModelSamplingDiscreteFlow, model_sampling.CONST), {}
        )()
        counts.set_parameters(shift=3.0)
        return counts
    bases = model_sampling.ModelSamplingDiscrete, model_sampling.EPS
    return type("Noise", bases, {})(zsnr=kind == "v from pure noise")


def denoised(x, sigma, flow):
    signal, spread = 1 - sigma if flow else 1, SPREADS.view(MEANS.shape)
    variance, offset = (signal * spread) ** 2 + sigma**2, x - signal * MEANS
    shares = (-(offset**2) / variance / 2 - variance.log() / 2).softmax(0)
    return (shares * (MEANS + signal * spread**2 / variance * offset)).sum(0)


def sample(kind, sigmas, speedup=1.0, sampler="euler", moves=True):
    """Returns the result, the sigmas at which the model was called, and the notices."""
    flow, calls, generator = kind == "flow", [], torch.Generator().manual_seed(1)
    setup = SamplingSetup("", sampler, sigmas.tolist())
    cache = AutoCache(
        AutoCacheSettings(speedup),
        SimpleNamespace(
            setup=setup, flow=flow, streams=(), moves_calls=moves, mask=None, latent_rounding=0.0
        ),
    )

    def computed(x, sigma):
        calls.append(sigma)
        return denoised(x, sigma, flow)[None]

    def model(x, sigma):
        return cache.predict(x, float(sigma[0]), None, computed)[0]

    def noise(*_):
        return torch.randn(1, 32, 32, generator=generator)

    counts = counting(kind)
    patcher = SimpleNamespace(get_model_object=lambda name: counts)
    model.inner_model = SimpleNamespace(
        inner_model=SimpleNamespace(model_sampling=counts), model_patcher=patcher
    )
    start = noise() * sigmas[0] + 0.4 * noise() * (1 - sigmas[0] if flow else 1)
    more = {} if sampler == "euler" else {"noise_sampler": noise}
    result = getattr(sampling, f"sample_{sampler}")(model, start, sigmas, disable=True, **more)
    return result, calls, " ".join(cache.summary(None, [])[1])


@pytest.mark.slow(
    unless=["noise-karras-first", "v from pure noise-normal-low denoise", "flow-beta-whole"]
)
@pytest.mark.parametrize(
    "part", [slice(None), slice(-13, None), slice(13)], ids=["whole", "low denoise", "first"]
)
@pytest.mark.parametrize("scheduler", samplers.SCHEDULER_NAMES)
@pytest.mark.parametrize("kind", ["noise", "v from pure noise", "flow"])
def test_half_the_calls_come_closer_than_half_the_steps_however_noise_is_counted(
    kind, scheduler, part
):
    sigmas = samplers.calculate_sigmas(counting(kind), scheduler, 24)[part]
    plain, (cached, calls, _) = sample(kind, sigmas)[0], sample(kind, sigmas, 2.0)
    fewer = sample(kind, thinned(sigmas, len(calls)))[0]
    assert (len(sigmas) - 1) / len(calls) == pytest.approx(2, rel=0.15)
    assert (cached - plain).norm() <= 0.7 * (fewer - plain).norm()


@pytest.mark.parametrize("sampler", ["euler_ancestral", "dpmpp_2m_sde"])
@pytest.mark.parametrize("kind", ["noise", "flow"])
def test_fresh_noise_is_allowed_for_and_where_it_cannot_be_another_sampler_is_named(kind, sampler):
    sigmas = samplers.calculate_sigmas(
        counting(kind), "karras" if kind == "noise" else "simple", 28
    )
    plain = sample(kind, sigmas, 1.0, sampler)[0]
    (allowed, _, silence), (blind, _, notice) = (
        sample(kind, sigmas, 1.5, sampler, moves) for moves in (True, False)
    )
    # This flow is skipped where it is almost straight, so it has little error to spare.
    assert (allowed - plain).norm() < (
        0.04 * plain.norm() if kind == "flow" else 0.8 * (blind - plain).norm()
    )
    assert (silence == "") == (kind == "flow")
    assert "such as euler or dpmpp_2m" in notice
    assert "adds fresh noise" in sample(kind, sigmas, 2.5, sampler)[2]
