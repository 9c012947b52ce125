import copy
import json
import random
import uuid

import pytest

from blockstride.testbed.templates import official
from blockstride.tools.editor import placing, rules
from blockstride.tools.editor.graph import MARK, NotAWorkflow, ancestors

OFFICIAL = dict(official())
CACHE, CONFIG, VAE = rules.CACHE.id, rules.CONFIG.id, rules.VAE.id
TYPES = {"model": "MODEL", "on_true": "MODEL", "on_false": "MODEL", "vae": "VAE"}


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
        made[key] = {"id": ids[key], "type": one["class_type"], "pos": [250 * ids[key], 0], "size": [200, 100]}
        made[key] |= {"inputs": [], "outputs": [{"links": []}], "widgets_values": values, **extras.get(key, {})}
    for key, one in nodes.items():
        for name, (source, _) in ((name, value) for name, value in one["inputs"].items() if isinstance(value, list)):
            links.append([len(links) + 1, ids[source], 0, ids[key], len(made[key]["inputs"]), TYPES.get(name, "*")])
            made[key]["inputs"].append({"name": name, "type": links[-1][-1], "link": len(links)})
            made[source]["outputs"][0]["links"].append(len(links))
    return {"nodes": list(made.values()), "links": links, "version": 0.4}


def nodes_of(workflow):
    return [one for level in rules.opened(workflow).levels for one in level.nodes]


def chains(workflow, kind="KSampler", name="model"):
    """For each node of that kind, the kinds that one of its inputs comes through, the nearest first."""

    def chain(one):
        return [(source := one.inputs[name].source).kind, *chain(source)] if name in one.inputs else []

    return [chain(one) for one in nodes_of(workflow) if one.kind == kind]


@pytest.fixture(params=[copy.deepcopy, drawn], ids=["api", "canvas"])
def form(request):
    return request.param


@pytest.mark.parametrize(("steps", "speedup"), [(4, None), (7, None), (8, "1.5x"), (15, "1.5x"), (16, "2x")])
def test_the_cache_is_as_bold_as_the_steps_allow(form, steps, speedup):
    changes = rules.accelerate(workflow := form(usual(steps)))
    assert chains(workflow) == [[CONFIG, *[CACHE] * bool(speedup), "UNETLoader"]]
    assert chains(workflow, "VAEDecode", "vae") == [[VAE, "VAELoader"]]
    assert chains(workflow, VAE, "config") == [[CONFIG]]
    assert f"at {speedup}" in changes.changed[0] if speedup else f"it has {steps}" in changes.left[0]
    assert changes.advice.startswith("Only the cache alters" if speedup else "Nothing that was added alters")


def test_the_nodes_go_after_the_last_switch_and_serve_every_sampler_of_that_model(form):
    nodes = usual(lora=node("LoraLoaderModelOnly", model=("model",)), other=node("UNETLoader"))
    nodes["switch"] = node("ComfySwitchNode", on_true=("lora",), on_false=("model",))
    for key, model in (("sampler", "switch"), ("second", "switch"), ("third", "other")):
        nodes[key] = node("KSampler", model=(model,), steps=20)
    rules.accelerate(workflow := form(nodes))
    assert chains(workflow) == [[CONFIG, CACHE, "ComfySwitchNode"]] * 2 + [[CONFIG, CACHE, "UNETLoader"]]
    assert len(chains(workflow, CONFIG)) == 2


@pytest.mark.parametrize("kind", ["EasyCache", "TeaCache", "BlockstrideDBCache"])
def test_a_cache_in_either_position_of_a_switch_gets_no_second(form, kind):
    nodes = usual(cache=node(kind, model=("model",)), sampler=node("KSampler", model=("switch",), steps=20))
    nodes["switch"] = node("ComfySwitchNode", on_true=("model",), on_false=("cache",))
    changes = rules.accelerate(workflow := form(nodes))
    assert chains(workflow) == [[CONFIG, "ComfySwitchNode"]]
    assert kind in changes.left[0]


def test_a_bypassed_cache_counts_only_if_it_is_ours_and_a_bypassed_sampler_is_left():
    for kind, first in (("EasyCache", [CONFIG, CACHE]), (CACHE, [CONFIG])):
        nodes = usual(cache=node(kind, model=("model",)), sampler=node("KSampler", model=("cache",), steps=20))
        rules.accelerate(workflow := drawn(nodes, cache={"mode": 4}))
        assert chains(workflow) == [[*first, kind, "UNETLoader"]]
    changes = rules.accelerate(workflow := drawn(usual(), sampler={"mode": 4}))
    assert chains(workflow) == [["UNETLoader"]]
    assert "it is bypassed" in changes.left[0]


def test_a_cache_is_seen_through_reroutes_and_named_links():
    nodes = usual(cache=node("EasyCache", model=("model",)), set=node("SetNode", model=("cache",)), get=node("GetNode"))
    nodes |= {"bend": node("Reroute", model=("get",)), "sampler": node("KSampler", model=("bend",), steps=20)}
    named = {"widgets_values": ["my model"]}
    changes = rules.accelerate(workflow := drawn(nodes, set=named, get=named))
    assert chains(workflow) == [[CONFIG, "Reroute", "GetNode"]]
    assert "EasyCache" in changes.left[0]


def test_another_packs_kind_of_model_is_left_alone():
    nodes = usual(model=node("WanVideoModelLoader"), sampler=node("WanVideoSampler", model=("model",), steps=20))
    assert "no stock model" in rules.accelerate(nodes).left[0]
    assert chains(nodes, "WanVideoSampler") == [["WanVideoModelLoader"]]


def test_a_vae_that_the_model_waits_for_does_not_wait_for_the_models_config(form):
    nodes = usual(
        encode=node("VAEEncode", vae=("vae",)), patch=node("Patch", model=("model",), latent=("encode",)),
        sampler=node("KSampler", model=("patch",), steps=20),
    )  # fmt: skip
    assert "on every GPU" in rules.accelerate(workflow := form(nodes)).changed[-1]
    assert chains(workflow, VAE, "config") == [[]]


def test_a_subgraph_that_is_used_twice_is_changed_once():
    workflow = copy.deepcopy(OFFICIAL["image_z_image_turbo"])
    use = next(one for one in nodes_of(workflow) if one.inner)
    workflow["nodes"].append(use.data | {"id": 900, "outputs": []})
    rules.accelerate(workflow)
    assert [one.level.name for one in nodes_of(workflow) if one.kind == CONFIG] == [use.inner.name]


def test_only_what_was_added_is_removed(form):
    rules.accelerate(workflow := form(usual()))
    workflow = json.loads(json.dumps(workflow).replace(rules.CACHE.title + MARK, "Mine now"))
    changes = rules.remove(workflow)
    assert chains(workflow) == [[CACHE, "UNETLoader"]]
    assert (len(changes.changed), len(changes.left)) == (2, 1)


def settled(value, key=""):
    """Without the counters of ids, which only grow, and the order of a port's links, which means nothing."""
    if isinstance(value, dict):
        return {name: settled(one, name) for name, one in value.items() if not name.startswith("last")}
    if key in ("links", "linkIds") and isinstance(value, list) and all(isinstance(one, int) for one in value):
        return sorted(value)
    return [settled(one) for one in value] if isinstance(value, list) else value


def test_every_official_template_is_accelerated_once_tidily_and_can_be_put_back():
    assert len(OFFICIAL) == 210
    for name, original in OFFICIAL.items():
        workflow = copy.deepcopy(original)
        changes = rules.accelerate(workflow)
        assert changes.changed or "is bypassed" in changes.left[0], name
        assert (rules.accelerate(again := copy.deepcopy(workflow)).changed, again) == ([], workflow), name
        for one in (one for one in nodes_of(workflow) if one.title.endswith(MARK)):
            box, others = placing.box_of(one.data), (other for other in one.level.nodes if other is not one)
            assert not any(box.touches(placing.box_of(other.data), 0) for other in others), name
            assert all(one not in ancestors(link.source) for link in one.inputs.values()), name
        rules.remove(workflow)
        assert settled(workflow) == settled(original), name


def test_a_damaged_workflow_is_refused_or_changed_but_never_crashes(form):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    chance, refused = random.Random(0), 0
    rules.accelerate(added := form(usual()))
    for turn in range(1500):
        nested = form is drawn and turn % 3 == 2
        workflow = json.loads(
            json.dumps(OFFICIAL["image_z_image_turbo"] if nested else (added, form(usual()))[turn % 2])
        )
        for holder, key in chance.sample(places(workflow), 12 if nested else 2):
            holder[key] = chance.choice([None, -1, 2, 1e400, 10**400, "", "2", [], [None], {}, {"id": []}, True])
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
