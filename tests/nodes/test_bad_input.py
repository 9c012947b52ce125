import pytest
import torch

from blockstride.demo.server import Failed


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            ("ParallelConfig", {"devices": "cpu, gpu one"}),
            "BlockstrideParallelConfig: devices has the entry 'gpu'.*Write",
        ),
        (
            ("ParallelConfig", {"devices": "cpu,cpu", "ulysses": 2, "cfg": 2}),
            "ulysses 2 x cfg 2 needs 4.*Lower",
        ),
        (
            ("ParallelConfig", {"devices": "cpu," * 7, "pipeline": 7}),
            "BlockstrideParallelConfig: .* 6 blocks. Set pipeline to 6",
        ),
        (
            ("ParallelConfig", {"devices": "cpu,cpu", "speeds": "1, fast"}),
            "speeds has the entry 'fast'",
        ),
        (("ParallelConfig", {"ulysses": 0}), "smaller than min"),
        (
            ("DBCache", {"first_blocks": 4, "last_blocks": 3}),
            r"BlockstrideDBCache: first_blocks \(4\).* 6 blocks. Lower",
        ),
        (("DBCache", {"threshold": "nan"}), "threshold is nan"),
    ],
)
def test_what_is_wrong_on_any_machine_is_an_error_that_names_the_input(comfy, step, message):
    with pytest.raises(Failed, match=message):
        comfy.sample("wan", step)


@pytest.mark.parametrize(
    ("name", "step", "message"),
    [
        (
            "flux",
            ("Patch", {"name": "adapt", "options": '{"kind": "dora"}'}),
            "DoRA .* pipeline to 2",
        ),
        (
            "wan",
            ("Patch", {"name": "halve_a_weight", "options": "{}"}),
            "weight wrapper .* pipeline to 2",
        ),
        ("SmallUNet", ("DBCache", {}), "UNet. Set cfg or data"),
    ],
)
def test_a_layout_that_the_model_cannot_take_is_an_error_that_names_one_that_works(
    comfy, name, step, message
):
    with pytest.raises(Failed, match=message):
        comfy.sample(name, comfy.parallel(2, tensor=2), step)
    works = comfy.sample(
        name, comfy.parallel(2, **{"cfg" if name == "SmallUNet" else "pipeline": 2}), step
    )
    assert len(works.report("ParallelConfig")["devices"]) == 2
    assert works.error(comfy.sample(name, step)) < 1e-4


@pytest.mark.parametrize(
    ("inputs", "notice"),
    [
        ({"devices": "0,1"}, "no cuda:0 or cuda:1"),
        ({}, "no GPU"),
        ({"ulysses": 4, "cfg": 2}, "shrank to one process"),
    ],
)
def test_gpus_that_this_machine_lacks_get_a_notice_and_a_plain_run(comfy, inputs, notice):
    run = comfy.sample("wan", ("ParallelConfig", inputs))
    assert torch.equal(run.value, comfy.sample("wan").value)
    assert notice in run.notices("ParallelConfig")


def test_the_devices_that_remain_are_still_used(comfy):
    run = comfy.sample(
        "wan", ("ParallelConfig", {"devices": "\ufeff CPU, cuda: 7 ,cpu\r\n", "ulysses": 3})
    )
    assert run.report("ParallelConfig")["devices"] == ["cpu", "cpu"]
    assert run.differs_by(comfy.sample("wan")) < 1e-4


def test_a_model_output_without_a_model_input_is_an_error(comfy):
    graph = comfy.workflow("wan", comfy.parallel(1))
    del graph.nodes["BlockstrideParallelConfig"]["inputs"]["model"]
    with pytest.raises(Failed, match="Connect a model"):
        comfy.run(graph)
