"""Whatever other packs do to a model, ranks give the plain run's picture or stand aside."""

import json
import random
import shutil
import uuid

import pytest
import safetensors.torch
import torch

from blockstride.testbed.graph import Graph

EXACT = 1e-4
SAMPLER = {"steps": 3, "cfg": 1.0}
PLACES = "layer", "attention", "block", "hook", "override", "around", "class"
MIRRORED = (
    "dict",
    "slots",
    "numpy",
    "uint8",
    "parameter",
    "bytearray",
    "array",
    "rolled",
    "generator",
)
MIRRORED += "legacy generator", "order", "file"
BEYOND_RANKS = "large", "views", "iterator"
EDITS = "one number", "layer attribute", "module", "weight"


@pytest.fixture
def own_copy(model_folder):
    """Gives the name of a copy of a model's file, whose loaded model no other test shares."""
    copies = []

    def copy(name, folder="diffusion_models"):
        copies.append(model_folder / folder / f"{name}_{uuid.uuid4().hex}.safetensors")
        shutil.copy(model_folder / folder / f"{name}.safetensors", copies[-1])
        return copies[-1].stem

    yield copy
    for path in copies:
        path.unlink()


def composed(comfy, **options):
    return comfy.patch("composed", nonce=uuid.uuid4().hex, **options)


def was_split(run):
    report = run.report("ParallelConfig")
    return len(report["devices"]) == 2 and sum(report["splits"].values()) > 0


def assert_same(spread, plain):
    assert spread.differs_by(plain) < EXACT * max(1, plain.value.std())


def on_ranks(comfy, model="wan", **options):
    """Samples under a composed patch on two ranks, and holds that against one process."""
    spread = comfy.sample(model, composed(comfy, **options), comfy.parallel(2), **SAMPLER)
    plain = comfy.sample(model, composed(comfy, **options), **SAMPLER)
    assert plain.differs_by(comfy.sample(model, **SAMPLER)) > 10 * EXACT
    assert_same(spread, plain)
    return spread


@pytest.mark.slow(unless=["hook"])
@pytest.mark.parametrize("place", ["layer", "attention", "hook"])
def test_a_patch_is_right_with_another_setting_than_it_was_first_seen_with(comfy, place):
    assert was_split(on_ranks(comfy, place=place, effect="scale"))
    assert was_split(on_ranks(comfy, place=place, effect="mix"))


@pytest.mark.parametrize("told_by", ["text", "number"])
def test_a_patch_is_right_when_it_starts_to_act_halfway(comfy, told_by):
    assert was_split(on_ranks(comfy, place="layer", effect="mix", start=1, told_by=told_by))


@pytest.mark.long(
    unless=[
        "dict-patch",
        "dict-host",
        "slots-host",
        "numpy-host",
        "uint8-host",
        "array-host",
        "order-host",
        "file-patch",
        "file-host",
    ]
)
@pytest.mark.slow(unless=["dict-host", "slots-host", "file-patch"])
@pytest.mark.parametrize("advanced_by", ["patch", "host"])
@pytest.mark.parametrize("state", MIRRORED)
def test_a_patch_is_right_whatever_holds_its_state(comfy, state, advanced_by):
    assert was_split(
        on_ranks(comfy, place="around", effect="scale", state=state, advanced_by=advanced_by)
    )


@pytest.mark.slow(unless=["large-host", "views-patch", "iterator-host"])
@pytest.mark.parametrize("advanced_by", ["patch", "host"])
@pytest.mark.parametrize("state", BEYOND_RANKS)
def test_state_that_cannot_be_compared_is_right_too_and_the_node_says_if_that_took_one_process(
    comfy, state, advanced_by
):
    run = on_ranks(comfy, place="around", effect="scale", state=state, advanced_by=advanced_by)
    assert was_split(run) or "ran in ComfyUI's own process" in run.notices("ParallelConfig")


@pytest.mark.parametrize(
    ("name", "options"),
    [("edit_in_step", {"step": 1}), ("know_layers_by_id", {}), ("hook_every_module", {})],
)
def test_what_no_copy_could_follow_runs_in_one_process(comfy, name, options):
    patch = comfy.patch(name, **options)
    run = comfy.sample("wan", patch, comfy.parallel(2), **SAMPLER)
    assert "ran in ComfyUI's own process" in run.notices("ParallelConfig")
    assert torch.equal(run.value, comfy.sample("wan", patch, **SAMPLER).value)
    assert run.differs_by(comfy.sample("wan", **SAMPLER)) > 10 * EXACT


@pytest.mark.long(
    unless=[
        "one number-False",
        "layer attribute-True",
        "module-True",
        "weight-False",
        "weight-True",
    ]
)
@pytest.mark.slow(unless=["module-True", "weight-False"])
@pytest.mark.parametrize("ranks_had_it", [False, True])
@pytest.mark.parametrize("what", EDITS)
def test_an_edit_of_the_loaded_model_reaches_the_ranks(comfy, own_copy, what, ranks_had_it):
    model = own_copy("wan")
    before = comfy.sample(model, *[comfy.parallel(2)] * ranks_had_it, **SAMPLER)
    edit = comfy.patch("edit", what=what)
    spread = comfy.sample(model, edit, comfy.parallel(2), **SAMPLER)
    assert was_split(spread)
    assert_same(spread, comfy.sample(model, edit, **SAMPLER))
    assert spread.differs_by(before) > 10 * EXACT


@pytest.mark.long(unless=["0", "6", "7"])
@pytest.mark.slow(unless=["6"])
@pytest.mark.parametrize("seed", range(10))
def test_random_patches_and_edits_give_the_picture_of_one_process(comfy, own_copy, seed):
    rng, model = random.Random(seed), own_copy("wan")
    for _ in range(2):  # the second round meets the ranks and proofs that the first has left
        edits = [
            comfy.patch("edit", what=what, block=rng.randrange(6)) for what in rng.sample(EDITS, 1)
        ]
        patches = [
            {
                "place": place,
                "effect": rng.choice(["scale", "mix"]),
                "start": rng.randrange(3),
                "told_by": rng.choice(["text", "number"]),
                "state": rng.choice(["none", *MIRRORED[:-1]]),
                "advanced_by": rng.choice(["patch", "host"]),
                "block": rng.randrange(6),
            }
            for place in rng.sample(PLACES, rng.randint(1, 3))
        ]
        axis = rng.choice(["ulysses", "ulysses", "ring", "tensor"])
        spread, plain = (
            comfy.sample(
                model, *edits, *(composed(comfy, **patch) for patch in patches), *ranks, **SAMPLER
            )
            for ranks in ([comfy.parallel(2, **{axis: 2})], [])
        )
        assert was_split(spread), (patches, spread.notices("ParallelConfig"))
        assert_same(spread, plain)


def test_a_unet_keeps_its_seamless_tiles(comfy):
    ranks, seamless = comfy.parallel(2, cfg=2), comfy.patch("make_seamless")
    before = comfy.sample("SmallUNet", ranks)
    spread = comfy.sample("SmallUNet", seamless, ranks)
    assert len(spread.report("ParallelConfig")["devices"]) == 2
    assert_same(spread, comfy.sample("SmallUNet", seamless))
    assert spread.differs_by(before) > 10 * EXACT
    assert torch.equal(comfy.sample("SmallUNet", ranks).value, before.value)


def test_the_proofs_of_an_earlier_release_are_kept_but_not_trusted(comfy):
    stored = comfy.server.base / "user/blockstride/proofs.json"
    stored.parent.mkdir(exist_ok=True)
    earlier = {
        "50078e9a9d578835967b7859": {"(usual)": "record"},
        "549e32036cace9fcdd45c549": {"blocks.0 a73d5926": "record", "(between)": "apart"},
    }
    stored.write_text(json.dumps(earlier))
    assert comfy.sample("wan", comfy.parallel(2)).report("ParallelConfig")["proved_blocks"] == 6
    assert json.loads(stored.read_text()).items() > earlier.items()


def decoded(comfy, name, *edits, ranks=0, mode="exact"):
    graph = Graph()
    vae = graph.vae(name)
    for what in edits:
        vae = graph.add("Edit", value=vae, what=what)
    if ranks:
        vae = graph.add("BlockstrideVAE", vae=vae, config=comfy.config(graph, ranks), mode=mode)
    samples = graph.add(
        "RigFresh", value=graph.latent(1, 16, 7, 4, scale=1.0), nonce=uuid.uuid4().hex
    )
    graph.add("RigSave", value=graph.add("VAEDecode", vae=vae, samples=samples))
    return comfy.run(graph)


@pytest.mark.slow(unless=["seamless-2", "eps-2"])
@pytest.mark.parametrize(
    ("what", "ranks"), [("seamless", 2), ("seamless", 3), ("eps", 2), ("numbers", 2)]
)
def test_an_edit_of_a_vae_reaches_ranks_that_have_it_already(comfy, own_copy, what, ranks):
    vae = own_copy("flux", "vae")
    before = decoded(comfy, vae, ranks=ranks)
    spread = decoded(comfy, vae, what, ranks=ranks)
    assert len(spread.report("VAE")["devices"]) == ranks
    assert spread.differs_by(decoded(comfy, vae, what)) < EXACT < spread.differs_by(before) / 10


def test_ranks_decode_with_the_loaded_vae_though_its_file_has_been_replaced(
    comfy, own_copy, model_folder
):
    vae = own_copy("flux", "vae")
    plain = decoded(comfy, vae)
    path = model_folder / f"vae/{vae}.safetensors"
    others = {name: -weight for name, weight in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(others, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    spread = decoded(comfy, vae, ranks=2)
    assert len(spread.report("VAE")["devices"]) == 2
    assert spread.differs_by(plain) < EXACT
