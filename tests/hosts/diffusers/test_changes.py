"""Whatever the user does to a model or to its call reaches the ranks."""

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from peft import LoraConfig

import blockstride
from blockstride.core.workers import wire
from blockstride.hosts.diffusers.ranks import POOL
from blockstride.testbed.pipelines import MINIATURES, WIDTH, noise

WAN, FLUX, PIXART = MINIATURES["wan"], MINIATURES["flux1"], MINIATURES["pixart"]


def twins(build, **degrees):
    """A plain pipeline, and the same on two ranks."""
    here, spread = build(), build()
    blockstride.enable_parallel(spread, devices="cpu,cpu", **degrees)
    return here, spread


def assert_alike(pipes, run):
    """Returns the plain result and the report."""
    plain, spread = map(run, pipes)
    report = blockstride.report(pipes[1])["parallel"]
    assert len(report["devices"]) == 2 and not report["idle_rounds"] * (report["cfg"] == 1), report
    assert (spread - plain).abs().max() < 1e-4 * plain.abs().max()
    return plain, report


def with_ip_adapter():
    pipe = FLUX.build()
    projection = {
        "proj.weight": noise(4 * WIDTH, 8),
        "proj.bias": noise(4 * WIDTH),
        "norm.weight": torch.ones(WIDTH),
    }
    names = [f"{at}.to_{part}_ip" for at in range(2) for part in "kv"]
    layers = {f"{name}.weight": 0.3 * noise(48, WIDTH) for name in names} | {
        f"{name}.bias": noise(48) for name in names
    }
    pipe.transformer._load_ip_adapter_weights(
        [{"image_proj": projection | {"norm.bias": noise(WIDTH)}, "ip_adapter": layers}]
    )
    return pipe


PICTURES = {
    "ip_adapter_image_embeds": [noise(1, 1, 8)],
    "negative_ip_adapter_image_embeds": [-noise(1, 1, 8)],
}


@pytest.mark.parametrize("axis", ["cfg", "ulysses"])
def test_an_ip_adapters_pictures_and_scale_do_between_calls_and_during_one(axis):
    def rescale(pipe, step, timestep, given):
        pipe.set_ip_adapter_scale(float(step))
        return {}

    pipes, seen = twins(with_ip_adapter, **{axis: 2}), []
    for scale, more in ((1.0, {}), (0.2, {}), (0.2, {"callback_on_step_end": rescale})):
        for pipe in pipes:
            pipe.set_ip_adapter_scale(scale)
        plain, report = assert_alike(
            pipes, lambda pipe, more=more: FLUX.run(pipe, **PICTURES, **more)
        )
        assert all((plain - other).abs().max() > 0.01 for other in seen)
        assert report[axis] == 2 and (axis != "cfg" or report["rounds"] == 4)
        seen.append(plain)


def test_a_change_between_the_positive_and_the_negative_reaches_only_the_negative():
    class Changing(diffusers.WanPipeline):
        @property
        def do_classifier_free_guidance(self):
            """The pipeline asks between its two calls."""
            self.transformer.blocks[1].norm1.eps = 1.5 - self.transformer.blocks[1].norm1.eps
            return True

    def build():
        (pipe := WAN.build()).__class__ = Changing
        return pipe

    plain, spread = twins(build, cfg=2)
    Changing.__call__ = diffusers.WanPipeline.__call__
    blockstride.enable_attention_backend(plain, "native")  # so that both are asked equally often
    assert_alike((plain, spread), WAN.run)


@pytest.mark.slow(unless=["pipeline"])
@pytest.mark.parametrize("axis", ["ulysses", "tensor", "pipeline"])
def test_only_the_weights_that_have_changed_are_sent_also_during_a_call(axis, monkeypatch):
    def edit(pipe, step, timestep, given):
        pipe.transformer.transformer_blocks[1].ff.net[2].weight.data.mul_(-2 if step == 1 else 1)
        return {}

    def post(self, parcels, poll=None):
        sent.append(
            sum(one.nbytes for parcel in parcels[:1] for one in parcel.tensors) * bool(poll)
        )
        return stock(self, parcels, poll)

    pipes, sent, stock = twins(FLUX.build, **{axis: 2}), [], wire.Outbox.post
    monkeypatch.setattr(wire.Outbox, "post", post)
    first, _ = assert_alike(pipes, FLUX.run)
    whole = sum(sent)
    for pipe in pipes:
        torch.manual_seed(0)
        pipe.transformer.add_adapter(
            LoraConfig(r=2, target_modules=["to_q", "to_out.0"], init_lora_weights=False)
        )
    second, _ = assert_alike(pipes, FLUX.run)
    third, _ = assert_alike(pipes, lambda pipe: FLUX.run(pipe, callback_on_step_end=edit))
    assert (
        whole < sum(sent) < 1.15 * whole
        and min((first - second).abs().max(), (second - third).abs().max()) > 0.01
    )


@pytest.mark.parametrize("axis", ["ulysses", "cfg"])
def test_a_hook_runs_on_the_ranks_and_what_it_stores_comes_back(axis):
    pipes, stores = twins(WAN.build, **{axis: 2}), ([], [])
    for pipe, store in zip(pipes, stores, strict=True):
        pipe.transformer.blocks[1].ffn.register_forward_hook(
            lambda _, args, out, store=store: store.append(out.std()) or out * len(store)
        )
    _, report = assert_alike(pipes, WAN.run)
    assert report["ulysses"] == 2 and report["splits"]["replicated"] == 8
    assert len(stores[0]) == 8 and torch.allclose(*map(torch.stack, stores), rtol=1e-4)


@pytest.mark.slow(unless=["pag-2-data", "pag-1-cfg", "chunks-2-data"])
@pytest.mark.parametrize(("prompts", "axis"), [(2, "data"), (1, "data"), (1, "cfg")])
@pytest.mark.parametrize("how", ["pag", "chunks"])
def test_a_batch_whose_rows_belong_together_is_not_cut(how, prompts, axis):
    def build():
        pipe = PIXART.build("PixArtSigmaPAGPipeline" if how == "pag" else "")
        for block in pipe.transformer.transformer_blocks if how == "chunks" else ():
            block.set_chunk_feed_forward(2 * prompts, 0)
        return pipe

    pipes = twins(build, **{axis: 2})
    blockstride.enable_parallel(other := PIXART.build(), devices="cpu,cpu", **{axis: 2})
    PIXART.run(other)
    workers, more = list(POOL.workers), {"pag_scale": 2.0} if how == "pag" else {}
    _, report = assert_alike(pipes, lambda pipe: PIXART.run(pipe, prompts, **more))
    assert (
        report["ulysses"] == 2
        and "depend on each other" in report["notices"][0]
        and POOL.workers == workers
    )
    assert blockstride.report(other)["parallel"][axis] == 2


def test_a_record_that_no_longer_holds_for_a_block_gives_way():
    class Late(WanTransformerBlock):
        def forward(self, hidden_states, *args):
            out = super().forward(hidden_states, *args)
            return torch.cat([out[:, :40], 1.2 * out[:, 40:]], 1)

    def build():
        (pipe := WAN.build()).transformer.blocks[3].__class__ = Late
        return pipe

    Late.forward.__signature__ = __import__("inspect").signature(WanTransformerBlock.forward)
    _, report = assert_alike(twins(build, ulysses=2), WAN.run)
    assert (
        report["splits"] == {"record": 24, "lean": 0, "replicated": 8}
        and "does not hold for 25%" in report["notices"][0]
    )


def test_a_pipeline_made_from_a_cached_one_is_cached_and_can_be_set():
    def made_from(pipe):
        (new := diffusers.WanPipeline.from_pipe(pipe)).set_progress_bar_config(disable=True)
        return new

    first = WAN.build()
    blockstride.enable_cache(first, threshold=100.0)
    blockstride.enable_parallel(first, devices="cpu,cpu", ulysses=2)
    cached, second = WAN.run(first), made_from(first)
    for _ in range(2):
        assert (
            torch.equal(WAN.run(second), cached)
            and blockstride.report(second)["cache"]["skipped_blocks"]
        )
    blockstride.enable_cache(third := made_from(first), speedup=2)
    WAN.run(third, num_inference_steps=8)
    assert (
        blockstride.report(third)["cache"]["speedup"] == 2
        and blockstride.report(third)["parallel"]["ulysses"] == 2
    )
    blockstride.disable(second)
    assert {type(first), type(second), type(third)} == {diffusers.WanPipeline}
    assert torch.equal(WAN.run(first), WAN.run(WAN.build()))


def test_fast_attention_adds_no_work_where_references_take_most_tokens():
    pipe = FLUX.build("FluxKontextPipeline")
    pipe.prepare_latents_stock, call = (
        pipe.prepare_latents,
        {"max_area": 256 * 256, "height": 256, "width": 256},
    )

    def with_reference(*args, **kwargs):
        latents, _, ids, _ = pipe.prepare_latents_stock(*args, **kwargs)
        return latents, noise(1, 3 * len(ids), 16), ids, ids.repeat(3, 1) + torch.tensor([1, 0, 0])

    pipe.prepare_latents = with_reference
    blockstride.enable_fast_attention(pipe)
    FLUX.run(pipe, num_inference_steps=12, true_cfg_scale=1.0, **call)
    report = blockstride.report(pipe)["fast_attention"]
    assert (
        report["saved"] >= 0
        and "references" in report["notices"][0]
        and "cache" not in " ".join(report["notices"])
    )
