import diffusers
import pytest
import torch
import transformers

import blockstride
from blockstride.testbed import pipelines
from blockstride.testbed.pipelines import MINIATURES, noise, randomised

T5 = "google-t5/t5-small"


def spread(pipe, **parts):
    blockstride.enable_parallel(pipe, devices="cpu,cpu", smallest_gb=0, **parts)


def on_two(pipe, part):
    report = blockstride.report(pipe)[part]
    return report if len(report["devices"]) == 2 else pytest.fail(str(report))


@pytest.mark.slow
def test_a_list_of_prompts_goes_through_the_real_t5_the_transformer_and_the_vae_on_ranks():
    spec = MINIATURES["pixart"]
    pipe = spec.build(
        transformer=randomised(
            diffusers.PixArtTransformer2DModel(**spec.config | {"caption_channels": 512})
        ),
        text_encoder=transformers.T5EncoderModel.from_pretrained(T5),
        tokenizer=transformers.AutoTokenizer.from_pretrained(T5),
        vae=pipelines.vae("AutoencoderKL"),
    )

    def pictures():
        call = {name: value for name, value in spec.arguments().items() if "prompt" not in name}
        generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
        return pipe(
            ["a red house", "a boat", "snow"],
            **call | {"output_type": "pt", "generator": generators},
        )[0]

    plain = pictures()
    spread(pipe, data=2, text_encoder=True, vae=True)
    assert (pictures() - plain).abs().max() < 2e-3 < (plain[0] - plain[1]).abs().max()
    text = on_two(pipe, "text_encoder")
    assert max(text["weight_bytes"]) < 0.8 * text["model_bytes"]
    assert on_two(pipe, "vae") and on_two(pipe, "parallel")["idle_rounds"] == 0


@pytest.mark.parametrize("kind", ["Llama", "Qwen3", "Gemma2", "UMT5"])
def test_other_text_encoders_are_sliced_also_outside_the_pipelines_call(kind):
    sizes = {"vocab_size": 50, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
    sizes |= (
        {"d_kv": 8, "d_ff": 64}
        if kind == "UMT5"
        else {"num_key_value_heads": 3, "head_dim": 8, "intermediate_size": 64}
    )
    model = getattr(transformers, "UMT5EncoderModel" if kind == "UMT5" else f"{kind}ForCausalLM")
    encoder = randomised(model(getattr(transformers, f"{kind}Config")(**sizes)))
    pipe, ids = MINIATURES["wan"].build(text_encoder=encoder), torch.arange(18).view(2, 9)

    def states():
        with torch.no_grad():
            return torch.stack(
                encoder(
                    ids, attention_mask=(ids < 16).long(), output_hidden_states=True
                ).hidden_states
            )

    plain = states()
    spread(pipe, text_encoder=True)
    torch.testing.assert_close(states(), plain, atol=1e-4, rtol=1e-4)
    assert (
        max(on_two(pipe, "text_encoder")["weight_bytes"])
        < 0.8 * on_two(pipe, "text_encoder")["model_bytes"]
    )


@pytest.mark.long(
    unless=[
        "AutoencoderKL-exact",
        "AutoencoderKL-tiled",
        "AutoencoderKLFlux2-exact",
        "AutoencoderKLFlux2-tiled",
        "AutoencoderKLWan-exact",
        "AutoencoderKLWan-tiled",
        "AutoencoderKLQwenImage-exact",
        "AutoencoderKLLTXVideo-tiled",
        "AutoencoderKLCogVideoX-exact",
    ]
)
@pytest.mark.slow(
    unless=["AutoencoderKL-exact", "AutoencoderKLFlux2-tiled", "AutoencoderKLWan-exact"]
)
@pytest.mark.parametrize("mode", ["exact", "tiled"])
@pytest.mark.parametrize("name", pipelines.VAES)
@torch.no_grad()
def test_a_vae_encodes_and_decodes_on_ranks_as_it_does_alone(name, mode):
    vae, video = pipelines.vae(name), name not in ("AutoencoderKL", "AutoencoderKLFlux2")
    pipe, pixels = (
        MINIATURES["wan"].build(),
        noise(1, 3, *[9] * video, 48 if "Cog" in name else 56, 48),
    )
    pipe.vae, vae.use_tiling = vae, mode == "tiled"
    if video:
        vars(vae).update(
            {
                f"tile_sample_{what}_{axis}": size
                for axis in ("height", "width")
                for what, size in (("min", 32), ("stride", 24))
            }
        )
    else:
        vae.tile_sample_min_size, vae.tile_latent_min_size = 32, 4
    moments = vae.encode(pixels).latent_dist.parameters
    latent = moments.chunk(2, 1)[0]
    decoded, vae.use_tiling = vae.decode(latent).sample, mode != "tiled"
    spread(pipe, vae=mode)
    torch.testing.assert_close(
        vae.encode(pixels).latent_dist.parameters, moments, atol=2e-4, rtol=1e-4
    )
    assert on_two(pipe, "vae")["call"] == "encode"
    torch.testing.assert_close(
        vae.decode(latent, return_dict=False)[0], decoded, atol=2e-4, rtol=1e-4
    )
    assert ("tiles" in on_two(pipe, "vae")["summary"]) == (mode == "tiled") and vae.use_tiling == (
        mode != "tiled"
    )


@pytest.mark.parametrize("degrees", [{"ulysses": 2}, {"pipeline": 2}])
def test_a_controlnet_runs_on_ranks_and_counts_once_under_a_cache(degrees):
    spec = MINIATURES["flux1"]
    control = randomised(
        diffusers.FluxControlNetModel(**spec.config | {"num_layers": 1, "num_single_layers": 1})
    )
    pipe = spec.build(
        "FluxControlNetPipeline", controlnet=control, vae=pipelines.vae("AutoencoderKL")
    )

    def run(strength=1.0):
        torch.manual_seed(0)
        return spec.run(
            pipe,
            control_image=noise(1, 3, 96, 112).sigmoid(),
            controlnet_conditioning_scale=strength,
        )

    blockstride.enable_cache(pipe, threshold=100.0)
    here, without = run(), run(0.0)
    spread(pipe, controlnet=True, **degrees)
    assert (run() - here).abs().max() < 1e-4 < (without - here).abs().max()
    assert on_two(pipe, "controlnet") and on_two(pipe, "parallel")
