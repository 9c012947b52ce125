"""The planner, in a real ComfyUI.

Its choices for real models are in tests/core/policy/test_cost_model.py.
"""

import json

import pytest

from blockstride.testbed import models

EXACT = 1e-4
AUTO = "ParallelConfig", {"devices": "cpu,cpu"}


@pytest.fixture
def stored(comfy):
    path = comfy.server.base / "user/blockstride/devices.json"
    comfy.sample("wan", AUTO, steps=1)
    before = path.read_bytes()

    def change(**figures):
        data = json.loads(before)
        for entry in data.values():
            for part in (*entry["cards"], *entry["links"]):
                part |= {name: value for name, value in figures.items() if name in part}
            for rates in entry["models"].values():  # a busy machine times the kernels unevenly
                for card in rates:
                    card |= {"linear": 0.5, "attention": 0.5, "ring": 0.4}
        path.write_text(json.dumps(data))

    change.path = path
    yield change
    path.write_bytes(before)


def test_a_tiny_model_stays_on_one_device_and_the_machine_is_measured_once(comfy, stored):
    (entry,) = json.loads(stored.path.read_text()).values()
    assert all(1e8 < card["alone"] < 1e13 for card in entry["cards"])
    assert 1e7 < entry["links"][0]["bandwidth"] < 1e12
    stored(alone=1e11, together=1e11)
    written = stored.path.stat().st_mtime_ns
    run = comfy.sample("wan", AUTO)
    assert run.report("ParallelConfig")["devices"] == []
    assert "kept to one device" in run.report("ParallelConfig")["reason"]
    assert not run.notices("ParallelConfig")
    assert stored.path.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("name", "scene", "axis"),
    [
        ("wan", {}, "cfg"),
        ("wan", {"cfg": 1.0, "shape": (2, 16, 3, 6, 10)}, "data"),
        ("one_head", {"cfg": 1.0}, "ring"),
        ("SmallUNet", {}, "cfg"),
    ],
)
def test_on_slow_devices_it_picks_by_the_workflow_and_stays_exact(comfy, stored, name, scene, axis):
    stored(alone=1e6, together=1e6, bandwidth=1e6)
    run, plain = comfy.sample(name, AUTO, **scene), comfy.sample(name, **scene)
    assert run.report("ParallelConfig")[axis] == 2
    assert axis in run.report("ParallelConfig")["reason"].lower()
    assert run.differs_by(plain) < EXACT * max(1, plain.value.std())


def test_exact_never_gets_slices_that_round_anew(comfy, stored, model_folder):
    folder = model_folder / "diffusion_models"
    models.quantised(
        folder / "wan.safetensors", folder / "wan_in_int8.safetensors", "int8_tensorwise"
    )
    stored(alone=1e6, together=1e6, bandwidth=1e12, upload=1e3)

    def slices(name, quality):
        node = "Accelerate", {"quality": quality, "devices": "cpu,cpu"}
        run = comfy.sample(name, comfy.patch("pretend", memory_mb=0.1, flops=1e6), node, cfg=1.0)
        return "tensor 2" in run.report("Accelerate")["summary"].lower()

    assert [
        slices("wan", "exact"),
        slices("wan_in_int8", "close"),
        slices("wan_in_int8", "exact"),
    ] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("damage", [b"\xff[", None])
def test_a_damaged_file_is_measured_again(comfy, stored, damage):
    stored(alone=-1) if damage is None else stored.path.write_bytes(damage)
    assert comfy.sample("wan", AUTO).report("ParallelConfig")["reason"]
    assert all(
        card["alone"] > 0
        for entry in json.loads(stored.path.read_text()).values()
        for card in entry["cards"]
    )


def test_it_times_the_models_own_layer_and_kernel_once_also_beside_a_released_entry(comfy, stored):
    released = {
        key: {name: one[name] for name in ("cards", "links")}
        for key, one in json.loads(stored.path.read_text()).items()
    }
    stored.path.write_text(json.dumps(released))
    comfy.sample("wan", AUTO, ("AttentionBackend", {"backend": "sub_quad"}), steps=1)
    (entry,) = json.loads(stored.path.read_text()).values()
    ((name, (rates, _)),) = entry.pop("models").items()
    assert ([entry], name) == (
        list(released.values()),
        "96 by 128 in torch.float32, and heads of 32 by sub_quad",
    )
    assert 1 not in (rates["linear"], rates["attention"])
    assert rates["ring"] == 0  # that kernel gives no log-sum-exp
