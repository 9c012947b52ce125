"""A rank's work on torch's fake tensors, which have a device and a shape but no values.

They are on cuda:1, so an operation fails if one of its tensors is on the CPU or on the first card. Whatever would make
our code wait for the card is noted. No collective is carried out.
"""

import copy
import functools
import sys
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from blockstride.core.attention.ring import kernel_for, ring
from blockstride.core.attention.sparse import sparse_attention
from blockstride.core.attention.window import Picture, Window
from blockstride.core.base.model_call import Label, Numbering
from blockstride.core.base.plan_format import Setup
from blockstride.core.comm import group as groups
from blockstride.core.comm.layout import Layout
from blockstride.core.optimizations.block_cache.optimization import BlockCache
from blockstride.core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings
from blockstride.core.optimizations.fast_attention import cached_attention
from blockstride.core.optimizations.fast_attention.plan import AttentionPlan
from blockstride.core.optimizations.fast_attention.scheduling import FastSettings
from blockstride.core.optimizations.fast_attention.windowed import FastAttention
from blockstride.core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from blockstride.core.parallel.vae_bands import Bands
from blockstride.core.patches.rng import RngState
from blockstride.core.runtime import engine
from blockstride.core.runtime.distributed_executor import DistributedExecutor
from blockstride.core.runtime.host import HostCall
from blockstride.core.runtime.placement import Placement
from blockstride.core.runtime.splitter import Splitter
from blockstride.core.workers.rank import Rank
from blockstride.testbed import models
from blockstride.testbed.miniatures import WITH_RECORD
from blockstride.tools.doctor.pack import scene

pytestmark = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA"
)
CARD, CPU, SIGMAS = torch.device("cuda:1"), torch.device("cpu"), [1.0, 0.8, 0.6, 0.4, 0.2, 0.0]
OURS = {Path(groups.__file__).parents[2] / folder for folder in ("core", "hosts")}
AT_THE_END = (
    "has_nan",
    "_marks",
)  # ranks compare their outputs, when the reply waits for the card anyway
aten = torch.ops.aten


class Waits(list):
    """The names of the functions of ours that waited for the card. What the model itself does is not counted."""

    def note(self):
        frame = sys._getframe(2)
        while frame.f_globals["__name__"].startswith("torch") or frame.f_code.co_name.startswith(
            "__torch_"
        ):
            frame = frame.f_back
        if OURS & set(Path(frame.f_code.co_filename).parents):
            self.append(frame.f_code.co_name)


class Reads(TorchFunctionMode):
    """Gives a value to those who ask the card for one."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "item", "__bool__", "__float__", "__int__") and hasattr(
            args[0], "fake_mode"
        ):
            if args[0].is_cuda:
                self.waits.note()
            with unset_fake_temporarily():
                return func(torch.ones(args[0].shape, dtype=args[0].dtype))
        if func is torch.tensor and torch.device((kwargs or {}).get("device") or CPU) != CPU:
            self.waits.note()
        return func(*args, **kwargs or {})


class Copies(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.batch_norm_update_stats.default:  # it has no fake kernel
            assert {one.device for one in args[:3]} == {CARD}
            return torch.empty_like(args[1]), torch.empty_like(args[1])
        result, kwargs = func(*args, **kwargs or {}), kwargs or {}
        kinds = {
            one.device.type
            for one in tree_leaves((args, result))
            if torch.is_tensor(one) and one.ndim
        }
        unhurried = kwargs.get("non_blocking") or (func is aten.copy_.default and any(args[2:]))
        if len(kinds) > 1 and not (unhurried or func is aten.empty_like.default):
            self.waits.note()
        return result


class Backend:
    """Checks what NCCL or gloo would be given."""

    Options = _Options = SimpleNamespace

    def __init__(self, *args):
        pass

    def take(self, *tensors):
        assert all(one.device == self.home and one.is_contiguous() for one in tensors)
        return SimpleNamespace(wait=lambda: None)

    def alltoall_base(self, received, sent, expected, sizes, options):
        assert (len(received), len(sent)) == (sum(expected), sum(sizes))
        return self.take(received, sent)

    def send(self, tensors, *rest):
        return self.take(*tensors)

    recv = allreduce = send


def window(picture, share, span, device):
    """Its indices need values, so they are worked out for real. Those that it moves to its device go to the card."""
    assert device == CARD
    with unset_fake_temporarily():
        made = Window(picture, share, span, torch.device("meta"))
    vars(made).update(
        tree_map_only(torch.Tensor, lambda one: on_card(one) if one.is_meta else one, vars(made))
    )
    return made


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Gives the first of two ranks, their members and the waits. With `other` on the same card, they use gloo."""
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    for name, home in (("ProcessGroupNCCL", CARD), ("ProcessGroupGloo", CPU)):
        kind = type(name, (Backend,), {"home": home, "create_device": dict})
        monkeypatch.setattr(torch.distributed, name, kind, raising=False)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(groups.Group, "_passes_its_test", lambda self: True)
    monkeypatch.setattr(
        groups.Group, "_mark", lambda self: SimpleNamespace(elapsed_time=lambda end: 0)
    )
    monkeypatch.setattr(
        FakeTensor, "tolist", torch.Tensor.tolist
    )  # its own asks for each number by itself
    monkeypatch.setattr(cached_attention, "window_for", functools.cache(window))
    monkeypatch.setattr(Splitter, "_verdict", lambda self, block: "record")
    monkeypatch.setattr(RngState, "read", lambda self: {})
    monkeypatch.setattr(Rank, "memory", lambda self: 0)
    monkeypatch.setattr(
        torch.accelerator, "synchronize", lambda device: None
    )  # once, after a model call
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda like: True)

    @contextmanager
    def enter(other="cuda:0"):
        start = {"number": 0, "device": "cuda:1", "folders": [str(tmp_path)], "network": None}
        rank = Rank(
            start | {"first_transport": "NCCL" if other == "cuda:0" else "gloo"}, None, None
        )
        with (
            torch.no_grad(),
            FakeTensorMode(allow_non_fake_inputs=True),
            Reads(waits := Waits()),
            Copies(waits),
        ):
            yield rank, ((0, "cuda:1"), (1, other)), waits

    return enter


def on_card(value):
    def like(tensor):
        return torch.empty(
            tensor.shape,
            dtype=torch.bfloat16 if tensor.is_floating_point() else tensor.dtype,
            device=CARD,
        )

    return tree_map_only(torch.Tensor, like, value)


@pytest.fixture(scope="module", params=["flux1", "wan_t2v", "qwen"])
def subject(request):
    """A miniature's patcher, and the arguments with which a real sampler calls it."""
    from comfy import model_patcher, sample

    spec, calls = WITH_RECORD[request.param], []
    patcher = model_patcher.ModelPatcher(models.build(spec.host, spec.config), CPU, CPU)
    positive, negative, latent = scene(patcher, 192, 192, 9)
    patcher.model.diffusion_model.forward = lambda *args, **kwargs: (
        calls.append((args, kwargs)) or args[0]
    )
    sample.sample(
        patcher, latent["samples"], 1, 1, "euler", "simple", positive, negative, latent["samples"]
    )
    del patcher.model.diffusion_model.forward
    return patcher, calls[0]


class FirstRank:
    """A host whose pool runs only the first rank's jobs, in this process."""

    key, poll, state_sync = "run", None, None

    def __init__(self, rank):
        self.rank = rank

    def call(self, jobs, *calls):
        function, *args = next(iter(jobs.values()))
        reply = function(self.rank, *args)
        assert reply.output is None or reply.output.device == CARD
        return [reply._replace(output=True)] * len(jobs)

    def constraints(self, call):
        return call.constraints

    def proofs_file(self):
        return None

    def joined(self, call, outputs):
        return None


def steps(card, subject, degrees, cache=None, windows="", other="cuda:0"):
    """The waits in each step after the first two, which set things up."""
    from blockstride.hosts.comfy.models import cut_weights
    from blockstride.hosts.comfy.ranks import model_jobs, model_proxy
    from blockstride.hosts.comfy.sampling import adapters, workload

    (original, call), layout, found = subject, Layout(("cuda:1", other), **degrees), []
    guider = SimpleNamespace(
        model_patcher=original, conds={"positive": [{}]}, model_options=original.model_options
    )
    load = workload.ComfyWorkload(guider, Setup("", "euler", SIGMAS), [call[0][0].shape])
    patcher = type(original)(copy.deepcopy(original.model.diffusion_model).eval(), CARD, CPU)
    model, patcher.model = patcher.model, torch.nn.ModuleDict({"diffusion_model": patcher.model})
    holders = layout.size("tensor", "pipeline")
    share = (
        cut_weights.shares_of(patcher, load.spec, layout, [1e12] * 2)[0] if holders > 1 else None
    )
    plan = AttentionPlan(
        load.setup, load.grid(), 0.125, [one * len(load.blocks) for one in "FWRWF"]
    )
    optimizations = {"cache": BlockCache(cache, load)} if cache else {}
    optimizations |= (
        {"fast": FastAttention(FastSettings(plan, store=windows), load)} if windows else {}
    )
    model_jobs._keep(SimpleNamespace(kept=(kept := {})), 0, patcher, share)
    with card(other) as (rank, members, waits):
        for own in (
            vars(module)[kind] for module in model.modules() for kind in ("_parameters", "_buffers")
        ):
            own.update(on_card(own))
        rank.kept, host, numbering = kept, FirstRank(rank), Numbering(SIGMAS)
        getattr(
            model, "patch_embedding", SimpleNamespace()
        ).comfy_cast_weights = True  # Wan gives it fp32
        makers = {name: optimization.make_runner for name, optimization in optimizations.items()}
        engine.begin(
            rank, functools.partial(adapters.RankAdapter, 0, []), host.key, load.spec, makers
        )
        workers = [
            namedtuple("Worker", "number device")(*member) for member in members[: layout.size()]
        ]
        host.workload = load
        proofs = mock.MagicMock(noise=0.02)  # a fake tensor has no values to prove anything by
        proofs.__getitem__.return_value = {"(between)": "apart"}
        proofs.learn_the_usual.return_value = False
        dispatcher = DistributedExecutor(
            host, host, workers, Placement(layout, warmup_steps=1), proofs
        )
        for sigma in SIGMAS[:-1]:
            label = Label(sigma, grid=load.grid())
            payload = model_proxy.Invocation("forward", *on_card(call)), None
            dispatcher.round([HostCall(payload, label)], [numbering.number(label)], optimizations)
            found.append([name for name in waits if name not in AT_THE_END])
            waits.clear()
    engine.end(rank, host.key)
    figures = {
        name: one.summary(layout, [*dispatcher.all_stats[name].values()])[2]
        for name, one in optimizations.items()
    }
    assert (rank.sent > 0) == (layout.size() > 1)
    assert not windows or figures["fast"]["saved"] > 0
    assert not cache or figures["cache"]["skipped_blocks"]
    return found[2:]


@pytest.mark.parametrize(
    "degrees", [{"ulysses": 2}, {"ring": 2}, {"tensor": 2}, {"pipeline": 2, "bands": 2}], ids=str
)
def test_over_nccl_no_axis_waits_for_the_card(card, subject, degrees):
    assert steps(card, subject, degrees) == [[]] * 3


def test_over_gloo_only_what_is_sent_waits_for_it(card, subject):
    assert {
        name for step in steps(card, subject, {"ulysses": 2}, other="cuda:1") for name in step
    } == {"send"}


@pytest.mark.parametrize("store", ["device", "ram"])
def test_a_block_cache_waits_once_for_each_decision_and_windows_never(card, subject, store):
    eager = {"threshold": 9.0, "warmup_steps": 2, "store": store, "important_tokens": 0.1}
    assert steps(card, subject, {}, DBCacheSettings(**eager)) == [["relative"]] * 3
    assert steps(card, subject, {"ulysses": 2}, DBCacheSettings(**eager)) == [["_vote"]] * 3
    assert {
        name for step in steps(card, subject, {}, DBPruneSettings(**eager)) for name in step
    } == {"relative"}
    assert steps(card, subject, {}, windows=store) == [[]] * 3


def test_auto_cache_waits_once_in_a_computed_step_and_never_in_a_forecast(card):
    sigmas = torch.linspace(1, 0, 13).tolist()
    with card() as (_, _, waits):
        workload = SimpleNamespace(
            setup=Setup("", "euler", sigmas),
            flow=True,
            streams=(),
            moves_calls=True,
            mask=None,
            latent_rounding=0.0,
        )
        cache, x = AutoCache(AutoCacheSettings(), workload), torch.empty(1, 4, 8, device=CARD)
        for sigma in sigmas[:-1]:
            assert cache.predict(x, sigma, (), lambda x, sigma: x[None] * 2).device == CARD
    computed = cache.summary(None, [])[2]["computed_calls"]
    assert (waits, computed < 12) == (["_judge"] * (computed - 1), True)


def test_a_vaes_bands_never_wait_for_the_card(card):
    from comfy.ldm.modules.diffusionmodules.model import ResnetBlock

    block = ResnetBlock(in_channels=32, out_channels=32, temb_channels=0)
    with card() as (rank, members, waits), Bands(rank.group(members), [4, 3]):
        for module in block.modules():
            module._parameters.update(on_card(module._parameters))
        for width in (8, 512):  # a small band is copied, and a large one is not
            assert (
                block(torch.empty(1, 32, 4, width, dtype=torch.bfloat16, device=CARD)).device
                == CARD
            )
    assert (waits, rank.sent > 0) == ([], True)


def test_a_stray_tensor_and_a_stray_wait_are_caught(card, subject, monkeypatch):
    from blockstride.core.optimizations.block_cache import dbcache

    for device in (CPU, "cuda:0"):
        with card(), pytest.raises(RuntimeError, match=r"[Dd]evice"):
            torch.empty(2, device=CARD) + torch.empty(2, device=device)
    monkeypatch.setattr(dbcache, "stored", lambda tensor, in_ram: tensor.cpu())
    monkeypatch.setattr(sys.modules[steps.__module__], "OURS", {Path(__file__).parent})
    assert "<lambda>" in steps(card, subject, {}, DBCacheSettings(threshold=9.0, warmup_steps=3))[0]


def test_a_ring_takes_cudnns_kernel_where_torch_has_no_flash_as_on_windows(card, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda like: False)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda like: True)
    called, stock = [], aten._scaled_dot_product_cudnn_attention

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.extend([1] * (func is stock.default))
            return func(*args, **kwargs or {})

    with card(), Counting():
        q, k, v = qkv = torch.empty(3, 1, 70, 2, 64, dtype=torch.bfloat16, device=CARD)
        assert ring(q, iter([qkv[1:]] * 2), kernel_for(q, k, v, None)).shape == q.shape
    assert called == [1, 1]


def test_sparse_attention_never_waits_for_the_card(card):
    with card() as (_, _, waits):
        q, k, v = torch.empty(3, 2, 3000, 4, 64, dtype=torch.bfloat16, device=CARD)
        result = sparse_attention(q[:, 100:], k, v, 0.2, 0.125, Picture((29, 10, 10), 100, 3000))
    assert (result.shape, result.dtype, result.device, waits) == (
        (2, 2900, 4, 64),
        torch.bfloat16,
        CARD,
        [],
    )
