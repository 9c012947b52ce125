import random

import pytest

from blockstride.core.comm.devices import parse_devices, parse_speeds
from blockstride.core.comm.layout import AXES, Layout
from blockstride.core.comm.parallel_config import ParallelConfig
from blockstride.core.comm.rendezvous import transport

GPUS = "cuda:0", "cuda:1", "cuda:2", "cuda:3"


@pytest.mark.parametrize(
    "text",
    [
        "0,1",
        "cuda:0, cuda:1",
        "\ufeff CUDA : 0 ,1,\r\n",
        "0 1",
        "0;01",
        "\uff10\uff0c\uff11",
        "0\r\n1",
    ],
)
def test_devices_read_the_same_however_they_are_typed(text):
    assert parse_devices(text) == GPUS[:2]


@pytest.mark.parametrize("text", ["auto", " Auto\n", ""])
def test_auto_names_no_devices(text):
    assert parse_devices(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "0,,1",
        ",",
        "-1",
        "1.5",
        "cuda",
        "cuda:x",
        "auto,0",
        "mps",
        "0\x00",
        "9" * 2000,
        "cpu," * 9,
        ",".join(map(str, range(65))),
    ],
    ids=lambda text: repr(text[:12]),
)
def test_malformed_devices_are_a_short_error_that_names_the_input(text):
    with pytest.raises(ValueError, match=r"^devices .{,200}$"):
        parse_devices(text)


@pytest.mark.parametrize(
    ("config", "gpus", "layout", "notices"),
    [
        (ParallelConfig(), 4, Layout(GPUS), 0),
        (ParallelConfig(cfg=2), 4, Layout(GPUS[:2], cfg=2), 0),
        (ParallelConfig(ulysses=2, cfg=2), 4, Layout(GPUS, ulysses=2, cfg=2), 0),
        (ParallelConfig(ulysses=2, cfg=2), 3, Layout(GPUS[:2], ulysses=2), 1),
        (ParallelConfig(GPUS, ulysses=4), 3, Layout(GPUS[:3], ulysses=3), 2),
        (
            ParallelConfig(ulysses=2, pipeline=2, bands=4),
            2,
            Layout(GPUS[:2], pipeline=2, bands=4),
            1,
        ),
        (ParallelConfig(pipeline=2, bands=4), 1, Layout(GPUS[:1]), 2),
        (
            ParallelConfig(GPUS[::-1], (1, 0.2, 0.3, 0.4), ring=2),
            3,
            Layout(GPUS[2:0:-1], (0.2, 0.3), ring=2),
            1,
        ),
        (ParallelConfig(("cuda:0",) * 2), 1, Layout(("cuda:0",) * 2), 0),
        (ParallelConfig(), 1, Layout(GPUS[:1]), 1),
    ],
)
def test_a_config_shrinks_to_the_machine_and_says_so(config, gpus, layout, notices):
    fitted, said = config.fit(GPUS[:gpus])
    assert (fitted, len(said)) == (layout, notices)


@pytest.mark.parametrize("text", ["1,0.5", "\ufeff 2 ; 1.0,\r\n", "1 .5", "\uff14\uff0c\uff12"])
def test_speeds_read_the_same_however_they_are_typed(text):
    assert parse_speeds(text) == (1, 0.5)


@pytest.mark.parametrize("text", ["1,0", "1,-1", "nan", "inf,1", "fast", "1,,1", "1e9", "9" * 2000])
def test_malformed_speeds_are_a_short_error_that_names_the_input(text):
    with pytest.raises(ValueError, match=r"^speeds .{,200}$"):
        parse_speeds(text)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bands": 2}, "Set pipeline to 2"),
        ({"tensor": 64, "ring": 64}, "needs 4096 ranks, and the limit is 64"),
        ({"speeds": (1, 1)}, "speeds has 2 entries, but devices is auto"),
        ({"devices": GPUS, "speeds": (1, 1)}, "devices lists 4"),
    ],
)
def test_what_no_machine_could_run_is_an_error(settings, message):
    with pytest.raises(ValueError, match=message):
        ParallelConfig(**settings)


@pytest.mark.parametrize("seed", range(30))
def test_peers_along_any_axes_part_the_ranks_into_like_groups(seed):
    rng = random.Random(seed)
    degrees = {axis: rng.randint(2, 3) for axis in rng.sample(AXES, 3)}
    layout = Layout(tuple(map(str, range(27)))).with_degrees(**degrees)
    axes = rng.sample(AXES, rng.randint(1, 5))
    groups = {tuple(layout.peers(place, *axes)) for place in range(layout.size())}
    assert sorted(place for group in groups for place in group) == list(range(layout.size()))
    for group in groups:
        assert [layout.index(place, *axes) for place in group] == list(range(layout.size(*axes)))
        assert layout.along(group[-1], *axes).devices == tuple(map(str, group))


def test_nccl_is_only_for_distinct_cards(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    assert transport(GPUS) == "NCCL"
    assert {transport(devices) for devices in (["cuda:0"] * 2, ["cpu"] * 2, ["cuda:0", "cpu"])} == {
        "shared memory"
    }
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: False)  # as on Windows
    assert transport(GPUS) == "shared memory"
    assert transport(["cpu", "other/cpu"]) == transport(GPUS, "gloo") == "gloo"


def test_devices_of_other_machines_and_makes_are_fitted_and_kept_together():
    remote = "b/cpu", "b/cuda:0", "b/cuda:1"
    assert ParallelConfig().fit(["xpu:0"], remote)[0].devices == ("xpu:0", "b/cuda:0", "b/cuda:1")
    layout, notices = ParallelConfig(parse_devices("B / 1, 0, b/cpu, xpu:1, b/cpu")).fit(
        ["xpu:0", "xpu:1"], remote
    )
    assert layout.devices == ("xpu:0", "xpu:1", "b/cuda:1", "b/cpu")
    assert notices == ["No worker has joined for b/cpu."]
