import copy
import itertools
import json
import random
import sys
import uuid

import pytest

from blockstride.dev import ROOT
from blockstride.testbed.templates import official
from blockstride.tools.editor import node_types, placing, rules
from blockstride.tools.editor.graph import ADDED_SUFFIX, NotAWorkflow
from blockstride.tools.editor.tracing import ancestors

OFFICIAL = dict(official())
OURS, CONFIG, VAE = node_types.ACCELERATE.id, node_types.CONFIG, node_types.VAE.id
CACHE = "BlockstrideAutoCache"
TYPES = {
    "model": "MODEL",
    "on_true": "MODEL",
    "on_false": "MODEL",
    "vae": "VAE",
    "images": "IMAGE",
    "samples": "LATENT",
}
TYPES |= {
    "model_high_noise": "MODEL",
    "model_low_noise": "MODEL",
    "sigmas": "SIGMAS",
    "basic_pipe": "BASIC_PIPE",
}


def node(kind, **inputs):
    """An input that names another node in a tuple is a link."""
    links = {name: [value[0], 0] for name, value in inputs.items() if isinstance(value, tuple)}
    return {"class_type": kind, "inputs": inputs | links}


def usual(steps=20, **others):
    return {
        "model": node("UNETLoader"),
        "vae": node("VAELoader"),
        "sampler": node("KSampler", model=("model",), steps=steps),
        "decode": node("VAEDecode", samples=("sampler",), vae=("vae",)),
    } | others


def drawn(nodes, **extras):
    """The same in the canvas's format. `extras` has further fields for some nodes."""
    ids, links, made = {key: at + 1 for at, key in enumerate(nodes)}, [], {}
    for key, one in nodes.items():
        values = [0, "fixed", one["inputs"]["steps"]] if "steps" in one["inputs"] else []
        made[key] = {
            "id": ids[key],
            "type": one["class_type"],
            "pos": [250 * ids[key], 0],
            "size": [200, 100],
        }
        made[key] |= {
            "inputs": [],
            "outputs": [{"links": []}],
            "widgets_values": values,
            **extras.get(key, {}),
        }
    for key, one in nodes.items():
        for name, (source, _) in (
            (name, value) for name, value in one["inputs"].items() if isinstance(value, list)
        ):
            links.append(
                [
                    len(links) + 1,
                    ids[source],
                    0,
                    ids[key],
                    len(made[key]["inputs"]),
                    TYPES.get(name, "*"),
                ]
            )
            made[key]["inputs"].append({"name": name, "type": links[-1][-1], "link": len(links)})
            made[source]["outputs"][0]["links"].append(len(links))
    return {"nodes": list(made.values()), "links": links, "version": 0.4}


def nodes_of(workflow):
    return [one for level in rules.opened(workflow).levels for one in level.nodes]


def chains(workflow, kind="KSampler", name="model"):
    """For each node of that kind, the kinds that one of its inputs comes through, the nearest
    first.
    """

    def chain(one):
        return (
            [(source := one.inputs[name].source).kind, *chain(source)] if name in one.inputs else []
        )

    return [chain(one) for one in nodes_of(workflow) if one.kind == kind]


@pytest.fixture(params=[copy.deepcopy, drawn], ids=["api", "canvas"])
def form(request):
    return request.param


def qualities(workflow):
    saved = [one.data for one in nodes_of(workflow) if one.kind == OURS]
    return [
        one["widgets_values"][0] if "widgets_values" in one else one["inputs"]["quality"]
        for one in saved
    ]


def test_accelerate_goes_before_the_sampler_whatever_its_steps_and_can_then_be_set_to_exact(form):
    changes = rules.accelerate(workflow := form(usual(4)))
    assert (chains(workflow), qualities(workflow)) == ([[OURS, "UNETLoader"]], ["close"])
    assert chains(workflow, "VAEDecode", "vae") == [[VAE, "VAELoader"]]
    assert (changes.cached, "may skip steps" in changes.advice) == (True, True)
    changes = rules.set_to_exact(workflow, only=changes.added)
    assert (chains(workflow), qualities(workflow)) == ([[OURS, "UNETLoader"]], ["exact"])
    assert (changes.cached, changes.advice) == (False, "The picture stays as it is.")


def test_a_value_that_the_frontend_also_saves_by_name_is_set_in_both_places():
    workflow = drawn(usual())
    added = rules.accelerate(workflow).added
    (ours,) = (saved for saved in workflow["nodes"] if saved["type"] == OURS)
    ours["widgets_values_named"] = {"quality": "close", "devices": "auto"}
    rules.set_to_exact(workflow, only=added)
    assert qualities(workflow) == ["exact"]
    assert ours["widgets_values_named"] == {"quality": "exact", "devices": "auto"}


def test_setting_or_removing_the_new_nodes_leaves_those_of_an_earlier_time(form):
    nodes = usual(other=node("UNETLoader"), second=node("KSampler", model=("other",), steps=20))
    nodes["earlier"] = node(OURS, model=("other",), quality="fast")
    nodes["second"]["inputs"]["model"] = ["earlier", 0]
    title = "Accelerate (accelerate)"
    nodes["earlier"]["_meta"] = {"title": title}
    fields = {"title": title, "widgets_values": ["fast", "auto"]}
    workflow = drawn(nodes, earlier=fields) if form is drawn else nodes
    added = rules.accelerate(workflow, quality="exact").added
    rules.set_to_exact(workflow, only=added)
    assert qualities(workflow) == ["fast", "exact"]
    rules.remove(workflow, only=added)
    assert qualities(workflow) == ["fast"]
    rules.remove(workflow)
    assert qualities(workflow) == []


def test_the_users_own_node_behind_a_switch_decides(form):
    nodes = usual(mine=node(OURS, model=("model",)))
    nodes["switch"] = node("ComfySwitchNode", on_true=("mine",), on_false=("model",))
    nodes["sampler"] = node("KSampler", model=("switch",), steps=20)
    changes = rules.accelerate(workflow := form(nodes))
    assert chains(workflow) == [["ComfySwitchNode"]] and "there already" in changes.left[0]


@pytest.mark.parametrize("kind", ["UltimateSDUpscale", "FaceDetailer"])
def test_a_node_that_samples_and_decodes_gets_parallel_vae_but_a_patch_does_not(form, kind):
    nodes = usual(patch=node("InpaintPatch", model=("model",), vae=("vae",)))
    nodes["both"] = node(kind, model=("patch",), vae=("vae",))
    nodes["save"] = node("SaveImage", images=("both",))
    rules.accelerate(workflow := form(nodes))
    assert chains(workflow, kind, "vae") == [[VAE, "VAELoader"]]
    assert chains(workflow, "InpaintPatch", "vae") == [["VAELoader"]]


def test_each_thing_is_said_once(form):
    nodes = usual(low=node("UNETLoader"), second=node("KSampler", model=("low",), steps=20))
    nodes["{encode}"] = node("VAEEncode", vae=("vae",))
    first = rules.accelerate(workflow := form(nodes), titles={})
    assert first.changed == [
        "Put Accelerate, set to close, before KSampler (2 of them).",
        "Put Parallel VAE before VAEDecode and VAEEncode.",
    ]
    assert rules.accelerate(workflow, titles={}).left == [
        "KSampler (2 of them): Accelerate is there already.",
        "VAEDecode and VAEEncode: Parallel VAE is there already.",
    ]


def calls_made(work):
    counter = itertools.count()
    sys.setprofile(lambda *event: next(counter))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("shape", ["copies", "one chain", "one pile"])
def test_the_work_grows_with_the_workflow_and_no_faster(form, shape):
    def workflow_of(count):
        nodes = {"model 0": node("UNETLoader")}
        for at in range(1, count + 1):
            earlier = {"model": (f"model {at - 1}",)} if shape == "one chain" else {}
            nodes[f"model {at}"] = node("LoraLoader" if earlier else "UNETLoader", **earlier)
            nodes[f"vae {at}"] = node("VAELoader")
            nodes[f"sampler {at}"] = node("KSampler", model=(f"model {at}",), steps=20)
            nodes[f"decode {at}"] = node(
                "VAEDecode", samples=(f"sampler {at}",), vae=(f"vae {at}",)
            )
        if shape == "one pile" and form is drawn:
            return drawn(nodes, **{key: {"pos": [at % 7, 0]} for at, key in enumerate(nodes)})
        return form(nodes)

    small, large = workflow_of(25), workflow_of(250)
    for command in (rules.accelerate, rules.remove):
        assert calls_made(lambda: command(large)) < 12 * calls_made(lambda: command(small))  # noqa: B023


def test_it_goes_after_the_last_switch_and_serves_every_sampler_of_that_model(form):
    nodes = usual(lora=node("LoraLoader", model=("model",)), other=node("UNETLoader"))
    nodes["switch"] = node("ComfySwitchNode", on_true=("lora",), on_false=("model",))
    for key, model in (
        ("sampler", "switch"),
        ("second", "switch"),
        ("third", "other"),
        ("fourth", "lora"),
    ):
        nodes[key] = node("KSampler", model=(model,), steps=20)
    rules.accelerate(workflow := form(nodes))
    assert chains(workflow) == [
        *[[OURS, "ComfySwitchNode"]] * 2,
        [OURS, "UNETLoader"],
        [OURS, "LoraLoader", "UNETLoader"],
    ]
    assert len(chains(workflow, OURS)) == 3


def test_a_cache_of_ours_that_is_bypassed_stays_off_and_a_bypassed_sampler_is_left():
    for kind, quality in (("EasyCache", "close"), (CACHE, "exact")):
        nodes = usual(
            cache=node(kind, model=("model",)), sampler=node("KSampler", model=("cache",), steps=20)
        )
        rules.accelerate(workflow := drawn(nodes, cache={"mode": 4}))
        assert (chains(workflow), qualities(workflow)) == ([[OURS, kind, "UNETLoader"]], [quality])
    changes = rules.accelerate(workflow := drawn(usual(), sampler={"mode": 4}))
    assert chains(workflow) == [["UNETLoader"]]
    assert ": bypassed" in changes.left[0]


def test_an_earlier_one_is_seen_through_reroutes_and_named_links():
    nodes = usual(
        ours=node(OURS, model=("model",)), set=node("SetNode", model=("ours",)), get=node("GetNode")
    )
    nodes |= {
        "bend": node("Reroute", model=("get",)),
        "sampler": node("KSampler", model=("bend",), steps=20),
    }
    named = {"widgets_values": ["my model"]}
    changes = rules.accelerate(workflow := drawn(nodes, set=named, get=named))
    assert chains(workflow) == [["Reroute", "GetNode"]]
    assert "already" in changes.left[0]


def test_other_packs_samplers_are_found_by_their_model_inputs_and_a_scheduler_is_none(form):
    nodes = usual(low=node("UNETLoader"), sigmas=node("BasicScheduler", model=("model",)))
    nodes["sampler"] = node(
        "Wan Two Experts", model_high_noise=("model",), model_low_noise=("low",), sigmas=("sigmas",)
    )
    rules.accelerate(workflow := form(nodes))
    assert [
        chains(workflow, "Wan Two Experts", f"model_{one}_noise") for one in ("high", "low")
    ] == [[[OURS]]] * 2
    assert chains(workflow, "BasicScheduler") == [["UNETLoader"]]


def test_a_model_that_comes_by_a_pipe_or_by_anything_everywhere_gets_it_on_the_way_in(form):
    nodes = usual(
        pipe=node("ToBasicPipe", model=("model",)),
        sampler=node("ImpactKSamplerBasicPipe", basic_pipe=("pipe",)),
    )
    rules.accelerate(workflow := form(nodes))
    assert chains(workflow, "ToBasicPipe") == [[OURS, "UNETLoader"]]
    rules.accelerate(
        workflow := form(
            usual(all=node("Anything Everywhere", model=("model",)), sampler=node("KSampler"))
        )
    )
    assert chains(workflow, "Anything Everywhere") == [[OURS, "UNETLoader"]]


@pytest.mark.parametrize("folder", ["workflows", "workflows/api"])
def test_the_plain_branch_of_a_comparison_stays_plain(folder):
    changes = rules.accelerate(workflow := json.loads((ROOT / folder / "compare.json").read_text()))
    assert chains(workflow) == [[OURS, "UNETLoader"], ["UNETLoader"]]
    assert sorted(chains(workflow, "VAEDecode", "vae")) == [[VAE, "VAELoader"], ["VAELoader"]]
    assert "plain result for Compare" in " ".join(changes.left)


def test_a_bypassed_subgraph_is_left_as_it_is():
    original = OFFICIAL["video_wan2_2_14B_s2v"]
    rules.accelerate(workflow := copy.deepcopy(original))
    before, after = (
        [level for level in rules.opened(one).levels if level.uses] for one in (original, workflow)
    )
    same = [
        (all(use.off for use in old.uses), old.data["nodes"] == new.data["nodes"])
        for old, new in zip(before, after, strict=True)
    ]
    assert {is_off for is_off, _ in same} == {True, False}
    assert all(is_off == is_same for is_off, is_same in same)


def test_whole_numbers_may_be_written_with_a_point(form):
    for saved in (form(usual()), OFFICIAL["video_wan2_2_14B_s2v"]):
        usual_way, pointed = copy.deepcopy(saved), json.loads(json.dumps(saved), parse_int=float)
        assert rules.accelerate(pointed) == rules.accelerate(usual_way)
        assert pointed == usual_way


def test_where_the_canvass_titles_are_known_no_class_or_id_is_named():
    nodes = usual(
        sampler=node("KSamplerAdvanced", model=("model",)),
        second=node("KSamplerAdvanced", model=("model",)),
    )
    titles = {"KSamplerAdvanced": "KSampler (Advanced)", "VAEDecode": "VAE Decode"}
    assert rules.accelerate(drawn(nodes, decode={"title": "My frames"}), titles=titles).changed == [
        "Put Accelerate, set to close, before KSampler (Advanced) (2 of them).",
        "Put Parallel VAE before My frames.",
    ]


def test_another_packs_kind_of_model_is_left_alone():
    nodes = usual(
        model=node("WanVideoModelLoader"),
        sampler=node("WanVideoSampler", model=("model",), steps=20),
    )
    assert "no stock model" in rules.accelerate(nodes).left[0]
    assert chains(nodes, "WanVideoSampler") == [["WanVideoModelLoader"]]


def test_a_vae_that_the_model_waits_for_does_not_wait_for_the_models_config(form):
    nodes = usual(
        encode=node("VAEEncode", vae=("vae",)),
        patch=node("Patch", model=("model",), latent=("encode",)),
        config=node(CONFIG, model=("patch",)),
        sampler=node("KSampler", model=("config",), steps=20),
    )
    rules.accelerate(workflow := form(nodes))
    assert chains(workflow, VAE, "config") == [[]]
    del nodes["encode"], nodes["patch"]["inputs"]["latent"]
    rules.accelerate(workflow := form(nodes))
    assert chains(workflow, VAE, "config") == [[CONFIG]]


def test_an_upscale_model_gets_its_node_once_for_all_who_use_it_and_can_lose_it_again(form):
    nodes = usual(
        loader=node("UpscaleModelLoader"),
        stock=node("ImageUpscaleWithModel", upscale_model=("loader",)),
        tiled=node("UltimateSDUpscale", upscale_model=("loader",), model=("model",)),
        ours=node("BlockstrideUpscale", upscale_model=("loader",)),
    )
    rules.accelerate(workflow := form(nodes))
    assert rules.accelerate(workflow).changed == []
    wrapped = [[node_types.UPSCALE_MODEL.id, "UpscaleModelLoader"]]
    for kind in ("ImageUpscaleWithModel", "UltimateSDUpscale"):
        assert chains(workflow, kind, "upscale_model") == wrapped
    assert len(chains(workflow, node_types.UPSCALE_MODEL.id)) == 1
    assert chains(workflow, "BlockstrideUpscale", "upscale_model") == [["UpscaleModelLoader"]]
    rules.remove(workflow)
    assert chains(workflow, "UltimateSDUpscale", "upscale_model") == [["UpscaleModelLoader"]]


def test_a_subgraph_that_is_used_twice_is_changed_once():
    workflow = copy.deepcopy(OFFICIAL["image_z_image_turbo"])
    use = next(one for one in nodes_of(workflow) if one.inner)
    workflow["nodes"].append(use.data | {"id": 900, "outputs": []})
    rules.accelerate(workflow)
    assert [one.level.name for one in nodes_of(workflow) if one.kind == OURS] == [use.inner.name]


def test_only_what_was_added_is_removed(form):
    rules.accelerate(workflow := form(usual()))
    workflow = json.loads(
        json.dumps(workflow).replace(node_types.ACCELERATE.title + ADDED_SUFFIX, "Mine now")
    )
    changes = rules.remove(workflow)
    assert chains(workflow) == [[OURS, "UNETLoader"]]
    assert (len(changes.changed), len(changes.left)) == (1, 1)


def settled(value, key=""):
    """Without the counters of ids, which only grow, and the order of a port's links, which means
    nothing.
    """
    if isinstance(value, dict):
        return {
            name: settled(one, name) for name, one in value.items() if not name.startswith("last")
        }
    if (
        key in ("links", "linkIds")
        and isinstance(value, list)
        and all(isinstance(one, int) for one in value)
    ):
        return sorted(value)
    return [settled(one) for one in value] if isinstance(value, list) else value


@pytest.mark.slow
def test_every_official_template_is_accelerated_once_tidily_and_can_be_put_back():
    assert len(OFFICIAL) == 210
    for name, original in OFFICIAL.items():
        workflow = copy.deepcopy(original)
        changes = rules.accelerate(workflow)
        assert changes.changed or ": bypassed" in changes.left[0], name
        assert (rules.accelerate(again := copy.deepcopy(workflow)).changed, again) == (
            [],
            workflow,
        ), name
        for one in (one for one in nodes_of(workflow) if one.title.endswith(ADDED_SUFFIX)):
            box, others = (
                placing.box_of(one.data),
                (other for other in one.level.nodes if other is not one),
            )
            assert not any(box.touches(placing.box_of(other.data), 0) for other in others), name
            assert all(one not in ancestors(link.source) for link in one.inputs.values()), name
        rules.remove(workflow)
        assert settled(workflow) == settled(original), name


def test_a_damaged_workflow_is_refused_or_changed_but_never_crashes(form):
    def places(value):
        keys = (
            value
            if isinstance(value, dict)
            else range(len(value))
            if isinstance(value, list)
            else ()
        )
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    chance, refused = random.Random(0), 0
    rules.accelerate(added := form(usual()))
    for evaluation in range(1500):
        nested = form is drawn and evaluation % 3 == 2
        workflow = json.loads(
            json.dumps(
                OFFICIAL["image_z_image_turbo"]
                if nested
                else (added, form(usual()))[evaluation % 2]
            )
        )
        for holder, key in chance.sample(places(workflow), 12 if nested else 2):
            holder[key] = chance.choice(
                [None, -1, 2, 1e400, 10**400, "", "2", [], [None], {}, {"id": []}, True]
            )
        try:
            rules.accelerate(copy.deepcopy(workflow))
            rules.remove(workflow)
        except NotAWorkflow:
            refused += 1
    assert 0 < refused < 750


def test_too_many_nodes_or_models_are_refused():
    with pytest.raises(NotAWorkflow, match="10,001 nodes"):
        rules.accelerate({str(at): node("Note") for at in range(10_001)})
    nodes = {uuid.uuid4().hex: node("UNETLoader") for _ in range(501)}
    with pytest.raises(NotAWorkflow, match="501 separate models"):
        rules.accelerate(nodes | {f"of {key}": node("KSampler", model=(key,)) for key in nodes})
