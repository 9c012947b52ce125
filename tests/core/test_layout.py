import pytest

from blockstride.core.parallel.devices import parse_devices
from blockstride.core.parallel.group import transport
from blockstride.core.parallel.layout import Layout, ParallelConfig

GPUS = "cuda:0", "cuda:1", "cuda:2", "cuda:3"


@pytest.mark.parametrize(
    "text", ["0,1", "cuda:0, cuda:1", "\ufeff CUDA : 0 ,1,\r\n", "0 1", "0;01", "\uff10\uff0c\uff11", "0\r\n1"]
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
        (ParallelConfig(), 4, Layout(GPUS, ulysses=4), 0),
        (ParallelConfig(cfg=2), 4, Layout(GPUS[:2], cfg=2), 0),
        (ParallelConfig(ulysses=2, cfg=2), 4, Layout(GPUS, 2, 2), 0),
        (ParallelConfig(ulysses=2, cfg=2), 3, Layout(GPUS[:2], 2, 1), 1),
        (ParallelConfig(GPUS, ulysses=4), 3, Layout(GPUS[:3], 3, 1), 2),
        (ParallelConfig(("cuda:0",) * 2), 1, Layout(("cuda:0",) * 2, 2), 0),
        (ParallelConfig(), 1, Layout(GPUS[:1]), 1),
    ],
)
def test_a_config_shrinks_to_the_machine_and_says_so(config, gpus, layout, notices):
    fitted, said = config.fit(GPUS[:gpus])
    assert (fitted, len(said)) == (layout, notices)


def test_nccl_is_only_for_distinct_cards(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    assert transport(GPUS) == "NCCL"
    assert {transport(devices) for devices in (["cuda:0"] * 2, ["cpu"] * 2, ["cuda:0", "cpu"])} == {"gloo"}
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: False)  # as on Windows
    assert transport(GPUS) == "gloo"
