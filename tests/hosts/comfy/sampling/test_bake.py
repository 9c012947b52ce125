"""Bake Model, against the same workflow without it."""

import errno
import json
import uuid
from pathlib import Path

import pytest
import torch
from comfy import model_management
from safetensors.torch import load_file, save_file

from blockstride.core.storage import tensor_file
from blockstride.demo.server import Failed
from blockstride.hosts.comfy.baking import advice, int8, timing
from blockstride.hosts.comfy.ranks import machine
from blockstride.testbed import models
from blockstride.testbed.miniatures import MINIATURES

DEMO = "blockstride_demo_transformer"
EXACT = 1e-5
needs_int8 = pytest.mark.skipif(not int8.is_supported(), reason="this ComfyUI has no int8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKSTRIDE_BAKE_FOLDER", str(tmp_path / "baked"))
    return tmp_path / "baked"


@pytest.fixture
def bake(comfy):
    """Returns the steps that make Bake Model run, whatever ComfyUI has cached."""
    return lambda precision: (
        comfy.patch("renew", nonce=uuid.uuid4().hex),
        ("Bake", {"precision": precision}),
    )


@pytest.fixture
def copy_of(model_folder):
    """Returns the name of a copy of a model, with its weights changed by `edit`."""

    def copy(name, edit=lambda weights: None):
        source = model_folder / f"diffusion_models/{name}.safetensors"
        weights, metadata = models.load_torch_file(str(source), return_metadata=True)
        weights = {key: weight.clone() for key, weight in weights.items()}
        edit(weights)
        path = source.with_stem(uuid.uuid4().hex)
        save_file(weights, path, metadata)
        return path.stem

    return copy


def test_same_folds_the_loras_in_and_gives_the_very_same_picture(comfy, bake):
    loras = comfy.lora("wan_a"), comfy.lora("wan_b", 0.5)
    plain = comfy.sample("wan", *loras)
    baked = comfy.sample("wan", *loras, *bake("same"))
    report = baked.report("Bake")
    assert (report["folded"], report["written"], report["notices"]) == (2, True, [])
    assert baked.differs_by(plain) == 0 and plain.differs_by(comfy.sample("wan")) > 0.01
    stored = load_file(report["file"])["blocks.0.self_attn.v.weight"]
    base = load_file(comfy.server.base / "models/diffusion_models/wan.safetensors")
    assert not torch.equal(stored, base["blocks.0.self_attn.v.weight"])


def test_without_a_lora_same_writes_nothing(comfy, bake, folder):
    assert comfy.sample("wan", *bake("same")).report("Bake")["file"] is None
    assert not folder.exists()


@needs_int8
@pytest.mark.parametrize("with_lora", [False, True])
def test_int8_is_much_closer_to_fp32_than_fp8_is(comfy, bake, model_folder, with_lora):
    models.lora(model_folder / "loras/demo.safetensors", "blocks.3.self_attn.o", 128, 128)
    loras = [comfy.lora("demo", 0.5)] if with_lora else []
    plain = comfy.sample(DEMO, *loras)
    baked = comfy.sample(DEMO, *loras, *bake("int8"))
    in_fp8 = comfy.workflow(DEMO, *loras)
    in_fp8.nodes["UNETLoader"]["inputs"]["weight_dtype"] = "fp8_e4m3fn"
    assert baked.report("Bake")["int8_layers"] >= 96
    assert 0 < 2 * baked.error(plain) < comfy.run(in_fp8).error(plain)


@needs_int8
def test_a_layer_that_would_suffer_keeps_its_precision(comfy, bake, copy_of):
    def spike(weights):
        weights["blocks.2.ffn.0.weight"][:, 5] *= 300

    report = comfy.sample(copy_of("wan", spike), *bake("int8")).report("Bake")
    stored = load_file(report["file"])
    assert report["spared_layers"] == 1
    assert stored["blocks.2.ffn.0.weight"].dtype == torch.float32
    assert stored["blocks.3.ffn.0.weight"].dtype == torch.int8


@needs_int8
def test_a_faint_lora_on_a_base_in_int8_keeps_its_full_effect(comfy, bake, model_folder):
    folder = model_folder / "diffusion_models"
    base_file = folder / "wan_in_int8.safetensors"
    models.quantised(folder / "wan.safetensors", base_file, "int8_tensorwise", per_channel=True)
    strength = 0.02  # it moves a weight by a fifth of a step
    report = comfy.sample(base_file.stem, comfy.lora("wan_a", strength), *bake("int8")).report(
        "Bake"
    )

    def weight_in(file):
        tensors = load_file(file)
        return tensors["blocks.0.self_attn.v.weight"] * tensors["blocks.0.self_attn.v.weight_scale"]

    down, up = (
        tensor for _, tensor in sorted(load_file(model_folder / "loras/wan_a.safetensors").items())
    )
    wanted = strength * up @ down
    got = weight_in(report["file"]) - weight_in(base_file)
    assert (got * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)


@needs_int8
@pytest.mark.parametrize("kind", ["plain", "scaled"])
def test_a_base_in_fp8_goes_into_int8(comfy, bake, model_folder, kind):
    folder = model_folder / "diffusion_models"
    models.quantised(folder / "wan.safetensors", folder / "wan_fp8.safetensors", "float8_e4m3fn")

    def sample(*steps):
        graph = comfy.workflow("wan_fp8" if kind == "scaled" else "wan", comfy.lora(), *steps)
        if kind == "plain":
            graph.nodes["UNETLoader"]["inputs"]["weight_dtype"] = "fp8_e4m3fn"
        return comfy.run(graph)

    plain, in_int8, same = sample(), sample(*bake("int8")), sample(*bake("same"))
    assert in_int8.report("Bake")["int8_layers"] == 60 and in_int8.error(plain) < 0.03
    assert same.report("Bake")["file"] and same.differs_by(plain) == 0


@needs_int8
@pytest.mark.parametrize(
    ("speedup", "memory_share", "precision", "reason"),
    [
        (1.6, 2.0, "int8", "1.60 times as fast"),
        (0.4, 2.0, "same", "fits as it is"),
        (0.4, 0.8, "int8", "the model fits"),
        (0.4, 0.1, "same", "would still not fit"),
        (None, 0.8, "same", "does not run"),
    ],
)
def test_auto_takes_int8_where_it_is_faster_or_makes_the_model_fit(
    comfy, bake, monkeypatch, model_folder, speedup, memory_share, precision, reason
):
    size = (model_folder / "diffusion_models/wan.safetensors").stat().st_size
    memory = memory_share * size + model_management.minimum_inference_memory()
    monkeypatch.setattr(machine, "usable_memory", lambda devices: [memory])
    monkeypatch.setattr(timing, "int8_speedup", lambda *layer: speedup)
    report = comfy.sample("wan", *bake("auto")).report("Bake")
    assert report["precision"] == precision and reason in report["reason"]
    assert bool(report["file"]) == (precision == "int8")


@needs_int8
def test_a_layer_is_timed_once_and_the_choice_then_stays(comfy, bake):
    store = machine.user_folder() / "int8.json"
    store.unlink(missing_ok=True)
    comfy.sample("wan", *bake("auto"))
    ((key, speedup),) = json.loads(store.read_text()).items()
    assert 0.01 < speedup < 100
    store.write_text(json.dumps({key: 7.0}))
    assert "7.00 times" in comfy.sample("wan", *bake("auto")).report("Bake")["reason"]
    store.unlink()


@needs_int8
def test_accelerate_recommends_baking_where_it_pays_and_writes_nothing(
    comfy, bake, copy_of, folder, monkeypatch
):
    monkeypatch.setattr(advice, "MIN_MODEL_BYTES", 0)
    monkeypatch.setattr(advice, "_is_known_to_run_int8", lambda device: True)
    accelerate = "Accelerate", {"quality": "exact"}
    for speedup in (1.0, 1.7):
        monkeypatch.setattr(timing, "int8_speedup", lambda *layer, speedup=speedup: speedup)
        name = copy_of("wan")
        sentence = comfy.sample(name, accelerate).report("Accelerate")["next_step"]
        assert ("Bake Model" in sentence) == (speedup > 1)
    assert not folder.exists()
    after = comfy.sample(name, *bake("int8"), accelerate)
    assert "Bake Model" not in after.report("Accelerate")["next_step"]


def hooked(graph, positive, negative):
    hooks = graph.add("CreateHookLoraModelOnly", lora_name="wan_a.safetensors", strength_model=8.0)
    settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
    return graph.add("ConditioningSetProperties", cond_NEW=positive, **settings), negative


SHIFT = "ModelSamplingSD3", {"shift": 2.0}


@pytest.mark.parametrize(
    "name",
    [
        "close_over_a_block",
        "bind_to_a_layer",
        "call_through_an_earlier_clone",
        "edit_in_place",
        "mix_between_blocks",
    ],
)
def test_a_patch_before_it_acts_on_the_baked_model(comfy, bake, copy_of, name):
    model = copy_of("wan")
    unpatched = comfy.sample(model, SHIFT, comfy.lora())
    steps = SHIFT, comfy.patch(name), comfy.lora()
    plain = comfy.sample(model, *steps)
    baked = comfy.sample(model, *steps, *bake("same"))
    assert baked.report("Bake")["file"] and baked.report("Bake")["notices"] == []
    assert baked.differs_by(plain) == 0 and plain.differs_by(unpatched) > 100 * EXACT
    assert comfy.sample(model, *steps, seed=2).differs_by(plain) > 0  # the base still runs


@pytest.mark.parametrize("kind", ["bypass", "own_adapter"])
def test_what_cannot_be_baked_stays_a_patch_with_a_notice(comfy, bake, kind):
    steps = [comfy.lora("wan_b")]
    if kind == "bypass":
        steps += [comfy.lora("wan_a", kind="LoraLoaderBypassModelOnly")]
    else:
        steps += [comfy.lora("wan_a"), comfy.patch("use_its_own_adapter")]
    plain = comfy.sample("wan", *steps)
    baked = comfy.sample("wan", *steps, *bake("same"))
    assert baked.report("Bake")["folded"] == 1 and baked.codes("Bake") == ["bake_patch_left"]
    assert baked.differs_by(plain) < EXACT < plain.differs_by(comfy.sample("wan", steps[0])) / 100


@pytest.mark.parametrize("holder", ["global", "compile"])
def test_a_patch_that_cannot_be_moved_keeps_the_model_unbaked(comfy, bake, folder, holder):
    step = comfy.patch("hold_in_a_global")
    if holder == "compile":
        step = "TorchCompileModel", {"backend": "cudagraphs"}
    graph = comfy.workflow("wan", comfy.lora(), step, *bake("same"))
    graph.nodes["RigSave"]["inputs"]["value"] = ["RigLatent", 0]
    graph.add("Inspect", nonce="", after=["RigLatent", 0], model=["BlockstrideBake", 0])
    assert comfy.run(graph).codes("Bake") == ["bake_model_is_held"] and not folder.exists()


@needs_int8
@pytest.mark.parametrize("kind", ["LoraLoaderModelOnly", "LoraLoaderBypassModelOnly"])
def test_a_lora_after_it_has_its_effect(comfy, bake, kind):
    lora = comfy.lora("wan_a", 8.0, kind)
    plain = comfy.sample("wan", lora)
    baked = comfy.sample("wan", *bake("int8"), lora)
    assert baked.error(plain) < comfy.sample("wan").error(plain) / 4


@needs_int8
@pytest.mark.parametrize("ranks", [1, 2])
def test_so_has_a_hook_lora_which_comfyui_cannot_apply_to_int8(comfy, bake, ranks):
    before = [comfy.lora("wan_b", 4.0), comfy.patch("close_over_a_block")]
    plain = comfy.sample("wan", *before, SHIFT, conditioning=hooked)
    steps = *before, comfy.parallel(ranks), *bake("int8"), SHIFT
    unhooked = comfy.sample("wan", *steps)
    baked = comfy.sample("wan", *steps, conditioning=hooked)
    assert baked.codes("Bake") == ["bake_hook_lora"]
    assert baked.error(plain) < unhooked.error(plain) / 4
    assert comfy.sample("wan", *steps).differs_by(unhooked) == 0


@needs_int8
def test_a_hook_lora_gets_the_last_bake_and_no_patch_of_an_earlier_run(comfy, bake):
    steps = *bake("int8"), comfy.lora("wan_b", 8.0), ("Bake", {"precision": "same"})
    comfy.sample("wan", *steps, comfy.patch("bind_to_a_layer"))
    plain = comfy.sample("wan", steps[2], conditioning=hooked)
    assert comfy.sample("wan", *steps, conditioning=hooked).error(plain) < 0.015


@needs_int8
def test_a_baked_model_can_be_merged_into_another(comfy, bake):
    graph = comfy.workflow("wan", comfy.lora("wan_a", 8.0), *bake("int8"))
    models = {"model1": ["UNETLoader", 0], "model2": ["BlockstrideBake", 0]}
    graph.nodes["KSampler"]["inputs"]["model"] = graph.add("ModelMergeSimple", ratio=0.5, **models)
    halfway = comfy.sample("wan", comfy.lora("wan_a", 4.0))
    assert comfy.run(graph).error(halfway) < comfy.sample("wan").error(halfway) / 4


@needs_int8
@pytest.mark.long(unless=["tensor", "ulysses"])
@pytest.mark.slow
@pytest.mark.parametrize("axis", ["ulysses", "ring", "cfg", "tensor", "pipeline", "data"])
def test_ranks_read_the_baked_file_on_every_axis(comfy, bake, axis):
    steps = comfy.lora("flux_a"), *bake("int8")
    shape = (2, 16, 10, 14)
    plain = comfy.sample("flux", *steps, shape=shape)
    spread = comfy.sample("flux", *steps, comfy.parallel(2, **{axis: 2}), shape=shape)
    assert spread.report("ParallelConfig")["devices"] == ["cpu", "cpu"]
    assert spread.error(plain) < comfy.sample("flux", steps[0], shape=shape).error(plain)
    file = plain.report("Bake")["file"]
    mapping = [rank for rank in comfy.ranks() if file in Path(f"/proc/{rank.pid}/maps").read_text()]
    assert len(mapping) >= 2 or axis == "tensor"


@pytest.mark.slow(unless=["Accelerate"])
@pytest.mark.parametrize("node", ["Accelerate", "AutoCache", "DBCache"])
def test_our_nodes_do_the_same_before_it_as_after_it(comfy, bake, node):
    before = comfy.sample(DEMO, (node, {}), *bake("int8"), steps=12, cfg=1.0)
    after = comfy.sample(DEMO, *bake("int8"), (node, {}), steps=12, cfg=1.0)
    uncached = comfy.sample(DEMO, *bake("int8"), steps=12, cfg=1.0)
    assert before.differs_by(after) == 0 < before.differs_by(uncached)


def test_the_file_is_reused_until_the_base_a_lora_or_a_strength_changes(
    comfy, bake, copy_of, model_folder
):
    def report(model, *lora):
        return comfy.sample(model, comfy.lora(*lora), *bake("same")).report("Bake")

    def nudge(weights):
        weights["blocks.5.ffn.2.weight"][7, 7] += 1e-3

    first = report("wan")
    under_another_name = report(copy_of("wan"))
    assert under_another_name["file"] == first["file"] and not under_another_name["written"]

    lora = load_file(model_folder / "loras/wan_a.safetensors")
    next(iter(lora.values()))[0, 0] += 1e-3
    save_file(lora, model_folder / "loras/nudged.safetensors")
    others = report(copy_of("wan", nudge)), report("wan", "nudged"), report("wan", "wan_a", 0.99)
    assert len({first["file"], *(other["file"] for other in others)}) == 4


def test_a_full_disk_gives_a_notice_and_the_unbaked_model(comfy, bake, folder, monkeypatch):
    def fail(writer):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensor_file.TensorFileWriter, "finish", fail)
    run = comfy.sample("wan", comfy.lora(), *bake("same"))
    assert run.codes("Bake") == ["bake_disk_full"]
    assert run.differs_by(comfy.sample("wan", comfy.lora())) == 0
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


def test_a_cancel_stops_it_within_a_layer_and_leaves_no_file(comfy, bake, folder, monkeypatch):
    added = []

    def add(writer, name, tensor):
        added.append(name)
        model_management.interrupt_current_processing()

    monkeypatch.setattr(tensor_file.TensorFileWriter, "add", add)
    with pytest.raises(Failed, match="interrupted"):
        comfy.sample("wan", comfy.lora(), *bake("same"))
    assert 1 <= len(added) <= 2 and {path.suffix for path in folder.iterdir()} <= {".lock"}


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, spec in MINIATURES.items() if spec.stock])
def test_every_family_is_read_back_as_it_was(comfy, bake, name):
    loras = [comfy.lora(name)] if MINIATURES[name].layer else []
    plain = comfy.scene(name, "", *loras)
    same = comfy.scene(name, "", *loras, *bake("same"))
    in_int8 = comfy.scene(name, "", *loras, *bake("int8"))
    assert same.codes("Bake") == in_int8.codes("Bake") == []
    assert same.differs_by(plain) == 0 and in_int8.error(plain) < 0.05
