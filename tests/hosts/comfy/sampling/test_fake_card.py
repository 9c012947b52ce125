"""The executors' work on torch's fake tensors, which have a device and a shape but no values.

They are on cuda:1, so an operation fails if one of its tensors is on the CPU or on the first card.
Whatever would make our code wait for the card is noted. No collective is carried out.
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

from blockstride.core.attention.ring import find_lse_kernel, ring
from blockstride.core.attention.sparse import sparse_attention
from blockstride.core.attention.window import Picture, Window
from blockstride.core.base.model_call import CallLabel, CallNumbering
from blockstride.core.base.plan_format import SamplingSetup
from blockstride.core.comm import group as groups
from blockstride.core.comm.layout import Layout
from blockstride.core.optimizations.block_cache.optimization import BlockCache
from blockstride.core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings
from blockstride.core.optimizations.fast_attention import inputs
from blockstride.core.optimizations.fast_attention.plan import AttentionPlan
from blockstride.core.optimizations.fast_attention.settings import FastAttentionSettings
from blockstride.core.optimizations.fast_attention.windowed import FastAttention
from blockstride.core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from blockstride.core.parallel.vae_bands import RowBandMode
from blockstride.core.patches.rng import RngState
from blockstride.core.runtime import rank_jobs
from blockstride.core.runtime.distributed_executor import DistributedExecutor
from blockstride.core.runtime.host import HostCall
from blockstride.core.runtime.local_executor import LocalExecutor
from blockstride.core.runtime.placement import Placement
from blockstride.core.runtime.runner import RunnerContext
from blockstride.core.runtime.splitter import Splitter
from blockstride.core.workers.rank import Rank
from blockstride.testbed import models
from blockstride.testbed.miniatures import WITH_RECORD
from blockstride.tools.doctor.pack import scene

pytestmark = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA"
)
CARD = torch.device("cuda:1")
CPU = torch.device("cpu")
SIGMAS = [1.0, 0.8, 0.6, 0.4, 0.2, 0.0]
OURS = {Path(groups.__file__).parents[2] / folder for folder in ("core", "hosts")}
# Ranks compare their outputs at the end, when the reply waits for the card anyway.
AT_THE_END = ("has_nan", "_marks")
aten = torch.ops.aten


class Waits(list):
    """The names of our functions that waited for the card. The model's own waits don't count."""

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
            assert {tensor.device for tensor in args[:3]} == {CARD}
            return torch.empty_like(args[1]), torch.empty_like(args[1])
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        kinds = {
            tensor.device.type
            for tensor in tree_leaves((args, result))
            if torch.is_tensor(tensor) and tensor.ndim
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
        assert all(tensor.device == self.home and tensor.is_contiguous() for tensor in tensors)
        return SimpleNamespace(wait=lambda: None)

    def alltoall_base(self, received, sent, expected, sizes, options):
        assert (len(received), len(sent)) == (sum(expected), sum(sizes))
        return self.take(received, sent)

    def send(self, tensors, *rest):
        return self.take(*tensors)

    recv = allreduce = send


def window(picture, share, span, device):
    """Work a window's indices out for real, and put on the card those that it would move there."""
    assert device == CARD
    with unset_fake_temporarily():
        made = Window(picture, share, span, torch.device("meta"))
    vars(made).update(
        tree_map_only(
            torch.Tensor, lambda tensor: on_card(tensor) if tensor.is_meta else tensor, vars(made)
        )
    )
    return made


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Return a context with the first of two ranks, their members and the waits.

    With `other` on the same card, the ranks use gloo.
    """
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
    monkeypatch.setattr(inputs, "window_for", functools.cache(window))
    monkeypatch.setattr(Splitter, "_known_strategy", lambda self, block: "record")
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

    spec = WITH_RECORD[request.param]
    calls = []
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

    key = "run"
    state_sync = None

    def __init__(self, rank, workload):
        self.rank = rank
        self.workload = workload
        self.pool = self

    def call(self, jobs, calls):
        function, *args = next(iter(jobs.values()))
        reply = function(self.rank, *args)
        assert reply.output is None or reply.output.device == CARD
        return [reply._replace(output=True)] * len(jobs)

    def tell(self, workers, function, *args):
        function(self.rank, *args)

    def rest(self):
        pass

    def constraints(self, call):
        return call.constraints

    def joined(self, call, outputs):
        return None


def make_executor(rank, members, layout, workload, optimizations):
    """Return an executor for the model that the rank keeps, which is local for a layout of 1."""
    from blockstride.hosts.comfy.sampling import adapters

    make_adapter = functools.partial(adapters.RankAdapter, 0, [])
    factories = {name: optimization.make_runner for name, optimization in optimizations.items()}
    if layout.size() == 1:
        return LocalExecutor(RunnerContext(make_adapter(rank), workload.spec, CARD, {}), factories)

    host = FirstRank(rank, workload)
    rank_jobs.begin(rank, make_adapter, host.key, workload.spec, factories)
    workers = [namedtuple("Worker", "number device")(*member) for member in members]
    proofs = mock.MagicMock(noise=0.02)  # a fake tensor has no values to prove anything by
    proofs.__getitem__.return_value = {"(between)": "apart"}
    proofs.learn_usual_strategy.return_value = False
    return DistributedExecutor(host, workers, Placement(layout, warmup_steps=1), proofs)


def make_optimizations(workload, cache, windows):
    optimizations = {}
    if cache:
        optimizations["cache"] = BlockCache(cache, workload)
    if windows:
        plan_rows = [method * len(workload.blocks) for method in "FWRWF"]
        plan = AttentionPlan(workload.setup, workload.grid(), 0.125, plan_rows)
        optimizations["fast"] = FastAttention(FastAttentionSettings(plan, store=windows), workload)
    return optimizations


def steps(card, subject, degrees, cache=None, windows="", other="cuda:0"):
    """Return the waits in each step after the first two, which set things up."""
    from blockstride.hosts.comfy.models import cut_weights
    from blockstride.hosts.comfy.ranks import model_jobs, model_proxy
    from blockstride.hosts.comfy.sampling.workload import ComfyWorkload

    original, (args, kwargs) = subject
    layout = Layout(("cuda:1", other), **degrees)
    guider = SimpleNamespace(
        model_patcher=original, conds={"positive": [{}]}, model_options=original.model_options
    )
    workload = ComfyWorkload(guider, SamplingSetup("", "euler", SIGMAS), [args[0].shape])
    optimizations = make_optimizations(workload, cache, windows)

    model = copy.deepcopy(original.model.diffusion_model).eval()
    patcher = type(original)(model, CARD, CPU)
    patcher.model = torch.nn.ModuleDict({"diffusion_model": model})
    share = None
    if layout.size("tensor", "pipeline") > 1:
        share = cut_weights.shares_of(patcher, workload.spec, layout, [1e12] * 2)[0]
    kept = {}
    model_jobs._keep(SimpleNamespace(kept=kept), 0, patcher, share)

    waits_by_step = []
    with card(other) as (rank, members, waits):
        for module in model.modules():
            module._parameters.update(on_card(module._parameters))
            module._buffers.update(on_card(module._buffers))
        if hasattr(model, "patch_embedding"):
            model.patch_embedding.comfy_cast_weights = True  # Wan gives it fp32
        rank.kept = kept
        executor = make_executor(rank, members, layout, workload, optimizations)
        numbering = CallNumbering(SIGMAS)
        for sigma in SIGMAS[:-1]:
            label = CallLabel(sigma, grid=workload.grid())
            payload = model_proxy.Invocation("forward", *on_card((args, kwargs))), None
            calls = [HostCall(payload, label)]
            (output,) = executor.execute(calls, [numbering.number(label)], optimizations)
            assert layout.size() > 1 or output.device == CARD
            waits_by_step.append([name for name in waits if name not in AT_THE_END])
            waits.clear()
    executor.end()

    figures = {
        name: optimization.summary(layout, executor.stats_of(name)).figures
        for name, optimization in optimizations.items()
    }
    assert (rank.sent > 0) == (layout.size() > 1)
    assert not windows or figures["fast"]["saved"] > 0
    assert not cache or figures["cache"]["skipped_blocks"]
    return waits_by_step[2:]


@pytest.mark.long(unless=["wan_t2v-{'ring': 2}", "qwen-{'ulysses': 2}"])
@pytest.mark.slow
@pytest.mark.parametrize(
    "degrees", [{"ulysses": 2}, {"ring": 2}, {"tensor": 2}, {"pipeline": 2, "bands": 2}], ids=str
)
def test_over_nccl_no_axis_waits_for_the_card(card, subject, degrees):
    assert steps(card, subject, degrees) == [[]] * 3


@pytest.mark.long(unless=["wan_t2v"])
@pytest.mark.slow
def test_over_gloo_only_what_is_sent_waits_for_it(card, subject):
    assert {
        name for step in steps(card, subject, {"ulysses": 2}, other="cuda:1") for name in step
    } == {"send"}


@pytest.mark.long(unless=["wan_t2v-ram"])
@pytest.mark.slow
@pytest.mark.parametrize("store", ["device", "ram"])
def test_a_block_cache_waits_once_for_each_decision_and_windows_never(card, subject, store):
    eager = {"threshold": 9.0, "warmup_steps": 2, "store": store, "important_tokens": 0.1}
    assert steps(card, subject, {}, DBCacheSettings(**eager)) == [["relative_change"]] * 3
    assert steps(card, subject, {"ulysses": 2}, DBCacheSettings(**eager)) == [["_vote"]] * 3
    assert {
        name for step in steps(card, subject, {}, DBPruneSettings(**eager)) for name in step
    } == {"relative_change"}
    assert steps(card, subject, {}, windows=store) == [[]] * 3


@pytest.mark.long
def test_auto_cache_waits_only_to_judge_the_sampler_and_a_computed_step(card):
    sigmas = torch.linspace(1, 0, 13).tolist()
    with card() as (_, _, waits):
        workload = SimpleNamespace(
            setup=SamplingSetup("", "euler", sigmas),
            flow=True,
            streams=(),
            moves_calls=True,
            mask=None,
            latent_rounding=0.0,
        )
        cache = AutoCache(AutoCacheSettings(), workload)
        x = torch.empty(1, 4, 8, device=CARD)
        for sigma in sigmas[:-1]:
            assert cache.predict(x, sigma, (), lambda x, sigma: x[None] * 2).device == CARD
    computed = cache.summary(None, []).figures["computed_calls"]
    assert computed < 12
    assert set(waits) == {"measure", "_compute", "_measure_miss"}
    assert waits.count("measure") <= 2 * 11
    assert waits.count("_measure_miss") < waits.count("_compute") == computed


def test_a_vaes_bands_never_wait_for_the_card(card):
    from comfy.ldm.modules.diffusionmodules.model import ResnetBlock

    block = ResnetBlock(in_channels=32, out_channels=32, temb_channels=0)
    with card() as (rank, members, waits), RowBandMode(rank.group(members), [4, 3]):
        for module in block.modules():
            module._parameters.update(on_card(module._parameters))
        for width in (8, 512):  # a small band is copied, and a large one is not
            assert (
                block(torch.empty(1, 32, 4, width, dtype=torch.bfloat16, device=CARD)).device
                == CARD
            )
    assert (waits, rank.sent > 0) == ([], True)


@pytest.mark.long(unless=["wan_t2v"])
def test_a_stray_tensor_and_a_stray_wait_are_caught(card, subject, monkeypatch):
    from blockstride.core.optimizations.block_cache import dbcache

    for device in (CPU, "cuda:0"):
        with card(), pytest.raises(RuntimeError, match=r"[Dd]evice"):
            torch.empty(2, device=CARD) + torch.empty(2, device=device)
    monkeypatch.setattr(dbcache, "to_storage", lambda tensor, in_ram: tensor.cpu())
    monkeypatch.setattr(sys.modules[steps.__module__], "OURS", {Path(__file__).parent})
    assert "<lambda>" in steps(card, subject, {}, DBCacheSettings(threshold=9.0, warmup_steps=3))[0]


def test_a_ring_takes_cudnns_kernel_where_torch_has_no_flash_as_on_windows(card, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda like: False)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda like: True)
    called = []
    stock = aten._scaled_dot_product_cudnn_attention

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is stock.default:
                called.append(1)
            return func(*args, **kwargs or {})

    with card(), Counting():
        q, k, v = qkv = torch.empty(3, 1, 70, 2, 64, dtype=torch.bfloat16, device=CARD)
        assert ring(q, iter([qkv[1:]] * 2), find_lse_kernel(q, k, v, None)).shape == q.shape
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
