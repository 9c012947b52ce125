"""The hardware's figures are rough: about what each card reaches in these models, and its links in
practice.
"""

import random
from dataclasses import replace

import pytest

from blockstride.core.comm.hardware import Card, Link, Machine, Rates
from blockstride.core.comm.layout import AXES, Layout
from blockstride.core.policy.cost_model import Work, overflow_bytes, step_seconds, traffic
from blockstride.core.policy.layout_search import best_layout

GB = 1e9
ANY = dict.fromkeys(AXES, 64)
FLUX = Work(
    4608,
    3072,
    24,
    57,
    6.45e9,
    76 / 57,
    2,
    23.6 * GB,
    0.2 * GB,
    1 * GB,
    1,
    1,
    ANY | {"cfg": 1, "data": 1},
)
HUNYUAN = replace(FLUX, tokens=119_000, depth=60, products=6.8e9, activations=25 * GB)
WAN = Work(
    32_760,
    1536,
    12,
    30,
    1.25e9,
    3,
    2,
    2.8 * GB,
    0.1 * GB,
    3 * GB,
    1,
    2,
    ANY | {"cfg": 2, "data": 1},
)
PCIE, NVLINK, ETHERNET = Link(20 * GB, 60e-6), Link(250 * GB, 60e-6), Link(1 * GB, 300e-6)


def machine(count, flops=90e12, memory=48 * GB, link=PCIE):
    return Machine(
        tuple(Card(f"cuda:{at}", memory, flops, flops, 20 * GB) for at in range(count)),
        (link,) * (count - 1),
    )


def gain(work, cards, **degrees):
    one = Layout(tuple(card.device for card in cards.cards))
    return step_seconds(work, cards, one.with_degrees()) / step_seconds(
        work, cards, one.with_degrees(**degrees)
    )


L20, H100 = machine(4), machine(4, 480e12, 80 * GB, NVLINK)


@pytest.mark.parametrize(
    ("work", "cards", "degrees", "published"),
    [
        pytest.param(FLUX, L20, {"ulysses": 2}, 1.71, id="cache-dit"),
        pytest.param(FLUX, L20, {"ulysses": 4}, 2.85, id="cache-dit"),
        pytest.param(FLUX, L20, {"tensor": 2}, 1.61, id="cache-dit"),
        pytest.param(replace(FLUX, compiled=True), H100, {"ulysses": 2}, 1.60, id="xDiT"),
        pytest.param(replace(FLUX, compiled=True), H100, {"ulysses": 4}, 2.64, id="xDiT"),
        pytest.param(
            FLUX, machine(4, 310e12, 80 * GB, NVLINK), {"ulysses": 4}, 1.58, id="xDiT uncompiled"
        ),
        pytest.param(
            FLUX, machine(4, 310e12, 80 * GB, NVLINK), {"ring": 2}, 1.26, id="xDiT uncompiled"
        ),
        pytest.param(HUNYUAN, H100, {"ulysses": 2}, 2.06, id="xDiT"),
        pytest.param(HUNYUAN, H100, {"ulysses": 4}, 3.70, id="xDiT"),
        pytest.param(FLUX, L20, {"ulysses": 2}, 1.76, id="raylight"),
    ],
)
def test_the_cost_model_is_within_a_tenth_of_published_speed_ups(work, cards, degrees, published):
    assert gain(work, cards, **degrees) == pytest.approx(published, rel=0.1)


def test_cfg_parallel_is_expected_to_gain_no_less_than_comfyuis_own_split():
    assert 1.7 < gain(WAN, L20, cfg=2) < 2


def test_it_prefers_the_axes_that_exchange_least():
    assert best_layout(WAN, machine(2))[0].title == "CFG 2"
    assert (
        best_layout(replace(FLUX, batch=4, limits=ANY | {"cfg": 1, "data": 4}), machine(4))[0].title
        == "data 4"
    )
    assert best_layout(WAN, machine(4))[0].cfg == 2


def test_it_uses_fewer_devices_where_more_would_be_slower():
    layout, why = best_layout(FLUX, machine(4, link=ETHERNET))
    assert (layout.size(), "one device" in why) == (1, True)
    assert (
        1
        < best_layout(replace(FLUX, compiled=True), machine(64, 480e12, 80 * GB, NVLINK))[0].size()
        < 32
    )


def test_two_small_cards_hold_a_large_model_without_offloading():
    work, cards = (
        replace(FLUX, in_blocks=19 * GB, activations=GB / 2),
        machine(2, memory=12 * GB, link=Link(3 * GB, 1e-4)),
    )
    cards = replace(cards, cards=tuple(replace(card, upload=3 * GB) for card in cards.cards))
    layout, why = best_layout(work, cards)
    assert (layout.pipeline, overflow_bytes(work, cards, layout), "no offloading" in why) == (
        2,
        0,
        True,
    )


def test_axes_that_talk_stay_on_the_fast_side_of_a_slow_link():
    islands = replace(
        machine(8, 480e12, 80 * GB), links=(NVLINK,) * 3 + (ETHERNET,) + (NVLINK,) * 3
    )
    layout = best_layout(WAN, islands)[0]
    assert (layout.cfg, layout.size()) == (2, 8)
    assert best_layout(replace(FLUX, compiled=True), islands)[0].size() == 4


def test_shares_follow_speed_but_not_its_noise():
    first, second = machine(2).cards
    for speed, expected in ((0.93, 1.0), (0.51, 0.5)):
        cards = Machine((first, replace(second, alone=speed * second.alone)), (NVLINK,))
        assert best_layout(HUNYUAN, cards)[0].speeds == (1.0, expected)


def test_ranks_that_share_a_device_gain_nothing():
    assert (
        best_layout(WAN, Machine((Card("cuda:0", 48 * GB, 90e12, 45e12, 20 * GB),) * 2, (PCIE,)))[
            0
        ].size()
        == 1
    )


@pytest.mark.long(unless=["2", "3", "4", "5", "6", "7", "8", "9", "10"])
@pytest.mark.slow(unless=["2", "3", "4"])
@pytest.mark.parametrize("count", range(2, 65))
def test_a_plan_is_allowed_stable_and_no_slower_than_the_obvious_ones(count):
    rng = random.Random(count)
    batch, branches = rng.choice([1, 1, 2, 5]), rng.choice([1, 2, 3])
    limits = {
        "cfg": branches,
        "data": batch,
        "pipeline": 30,
        "ring": 64,
        "ulysses": 12,
        "tensor": rng.choice([1, 12]),
    }
    work = replace(
        rng.choice([FLUX, HUNYUAN, WAN]), batch=batch, conditionings=branches, limits=limits
    )
    cards = machine(
        count,
        rng.uniform(20e12, 500e12),
        rng.choice([12, 24, 80]) * GB,
        rng.choice([PCIE, NVLINK, ETHERNET]),
    )
    layout, why = best_layout(work, cards)
    assert layout.size() == len(layout.devices) <= count
    assert all(layout.degrees[axis] <= limits[axis] for axis in AXES)
    rivals = [{axis: min(count, limits[axis])} for axis in AXES] + [{}]
    assert gain(work, cards, **layout.degrees) >= 1
    assert 1.03 * gain(work, cards, **layout.degrees) >= max(
        gain(work, cards, **rival) for rival in rivals
    )
    if count % 16 == 0:
        assert best_layout(work, cards) == (layout, why)


def test_ulysses_and_tensor_stay_inside_a_machine_however_fast_the_network():
    names = "cuda:0", "cuda:1", "b/cuda:0", "b/cuda:1"
    cards = tuple(replace(card, device=name) for card, name in zip(H100.cards, names, strict=True))
    assert best_layout(HUNYUAN, H100)[0].size("ulysses", "tensor") == 4
    chosen, _ = best_layout(HUNYUAN, replace(H100, cards=cards))
    assert chosen.size() == 4
    assert chosen.size("ulysses", "tensor") <= 2


def test_ranks_that_share_the_tokens_share_the_activations_but_for_whole_streams():
    work, cards = (
        replace(WAN, in_blocks=14 * GB, outside_blocks=0, activations=16 * GB),
        machine(4, memory=24 * GB),
    )
    one, whole = Layout(tuple(card.device for card in cards.cards)), 4 * 32_760 * 1536 * 2
    overflows = [
        overflow_bytes(work, cards, one.with_degrees(ulysses=count)) for count in (1, 2, 4)
    ]
    assert overflows == pytest.approx([8.4 * GB, 0.4 * GB + whole / 2, 0])


def with_rates(cards, *rates):
    return replace(cards, rates=(Rates(*rates),) * len(cards.cards))


def test_ring_is_chosen_only_where_its_own_kernel_was_measured_faster():
    work = replace(HUNYUAN, limits=HUNYUAN.limits | {"tensor": 1})
    chosen = [
        best_layout(work, with_rates(machine(2, memory=80 * GB), 1, 1, ring))[0].title
        for ring in (0, 0.6, 1, 1.2)
    ]
    assert chosen == ["Ulysses 2", "Ulysses 2", "Ulysses 2", "Ring 2"]


def test_faster_kernels_make_a_slow_link_not_worth_it_and_the_reason_has_the_figures():
    cards = machine(2, 150e12, link=Link(12 * GB, 1e-4))
    assert best_layout(FLUX, cards)[0].size() == 2
    layout, why = best_layout(FLUX, quick := with_rates(cards, 3, 3, 0))
    assert layout.size() == 1
    assert f"a step should take {step_seconds(FLUX, quick, layout):.3g} s there" in why
    slow = best_layout(FLUX, machine(2, link=ETHERNET))[1]
    assert "would be exchanges, at 1 GB/s" in slow


def test_wider_heads_cost_more_attention_and_more_traffic():
    one, wide = Layout(("cuda:0", "cuda:1")), replace(HUNYUAN, attention_width=4096)
    assert step_seconds(wide, H100, one.with_degrees()) > 1.25 * step_seconds(
        HUNYUAN, H100, one.with_degrees()
    )
    sent = [traffic(work, one.with_degrees(ulysses=2))["ulysses"][0] for work in (wide, HUNYUAN)]
    assert sent[0] / sent[1] == pytest.approx(4 / 3)


def test_a_host_that_cannot_offload_gets_a_layout_that_fits():
    work, cards = replace(WAN, in_blocks=28 * GB, products=14e9), machine(2, memory=24 * GB)
    assert overflow_bytes(work, cards, best_layout(work, cards)[0]) > 0
    layout, why = best_layout(replace(work, offloads=False), cards)
    assert (overflow_bytes(work, cards, layout), "one device lacks 8.8 GB" in why) == (0, True)
