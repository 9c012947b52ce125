"""One real ComfyUI serves most tests, with miniatures that load through its stock loaders."""

import gc
import importlib
import json
import os
import shutil
import sys
import types
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

from blockstride.demo.server import Server
from blockstride.dev import ROOT, link
from blockstride.testbed import every_comfy, models, train
from blockstride.testbed.graph import Graph
from blockstride.testbed.miniatures import MINIATURES

sys.path.append(str(ROOT / "tests" / "newer"))
importlib.import_module("comfy.stand_ins")
gc.set_threshold(100_000)
# Two lanes of tests share the cores, where idle threads would spin. Every process that a test
# starts is told so.
torch.set_num_threads(1)
QUICK_START = str(ROOT / "tests" / "quick_start")
os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
os.environ["PYTHONPATH"] += os.pathsep + QUICK_START
collect_ignore = ["hosts/diffusers", "hosts/comfy/stages/test_pipelines.py"] * (
    sys.version_info < (3, 11)
)  # as diffusers 0.43 needs
TEXT = 16
PACKS = {
    "blockstride": ROOT,
    "testbed": ROOT / "testbed" / "pack",
    "probes": ROOT / "tests" / "pack",
}
# --deterministic fills torch.empty with NaN, so a rank that used another's rows would fail every
# comparison.
FLAGS = ["--use-pytorch-cross-attention", "--deterministic", "--fp32-unet", "--fp32-vae"]
OURS = (
    "Accelerate",
    "Bake",
    "DBCache",
    "DBPrune",
    "AutoCache",
    "ParallelConfig",
    "FastAttention",
    "AttentionBackend",
    "Compile",
)
DEMO = "blockstride_demo_transformer"
TRAINED = dict.fromkeys([DEMO, "rough", "rougher"], (1, 16, 1, 16, 16)) | {
    "trained_flux": (1, 16, 16, 16)
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Take the markers `slow` and `long` off the cases that their `unless` names."""
    for item in items:
        case = item.callspec.id if hasattr(item, "callspec") else None
        item.own_markers = [
            marker for marker in item.own_markers if case not in marker.kwargs.get("unless", ())
        ]
        if sys.platform != "linux" and item.get_closest_marker("linux"):
            item.add_marker(pytest.mark.skip("needs Linux"))


@dataclass
class Run:
    value: torch.Tensor
    outputs: dict

    def report(self, node):
        return self.outputs[f"Blockstride{node}"]["blockstride"][-1]

    def notices(self, node):
        return " ".join(self.report(node)["notices"])

    def codes(self, node):
        return self.report(node)["notice_codes"]

    def error(self, plain):
        return ((self.value - plain.value).norm() / plain.value.norm()).item()

    def differs_by(self, other):
        assert self.value.shape == other.value.shape
        return (self.value - other.value).abs().max().item()


class Comfy:
    """A step is `(kind, inputs)`: a node that takes a model and gives one.

    `Blockstride` may be left off its kind.
    """

    def __init__(self, server):
        self.server = server

    def chain(self, graph, model, steps):
        for step in steps:
            kind, inputs = step(graph) if callable(step) else step
            kind = f"Blockstride{kind}" if kind in OURS else kind
            model = graph.add(kind, model=model, **inputs)
        return model

    def workflow(self, name, *steps, tokens=(7, 7), shape=None, conditioning=None, **sampler):
        """The miniatures have three heads, and by default 35 or 45 tokens of picture
        and 7 of text.
        """
        graph = Graph()
        if name == "trained_flux":
            model = graph.add("LoadNarrow", name=name, host="Flux", config=json.dumps(train.CONFIG))
        else:
            model = graph.add(name) if name == "SmallUNet" else graph.model(name)
        model = self.chain(graph, model, steps)
        if name in TRAINED:
            texts = [
                graph.add("BlockstrideDemoPrompt", text=text)
                for text in ("a red house on grass at noon", "")
            ]
        else:
            texts = [graph.text(seed, count, TEXT) for seed, count in enumerate(tokens)]
        shapes = {"flux": (1, 16, 10, 14), "SmallUNet": (1, 4, 8, 8), **TRAINED}
        latent = graph.latent(*(shape or shapes.get(name, (1, 16, 3, 6, 10))))
        texts = conditioning(graph, *texts) if conditioning else texts
        graph.add("RigSave", value=graph.sample(model, *texts, latent, **sampler))
        return graph

    def scene(self, *args, **kwargs):
        return self.run(self.staged(*args, **kwargs))

    def staged(self, name, scene, *steps, conditioning=None, batch=1, spec=None, **sampler):
        """Samples one of `MINIATURES`, in one of its scenes, or plainly for any other name."""
        graph, spec = Graph(), spec or MINIATURES.get(name) or every_comfy.miniature(name)
        if not hasattr(models.supported_models, spec.host):
            pytest.skip(f"this ComfyUI has no {spec.host}")
        config = json.dumps(spec.config)
        model = (
            graph.model(name)
            if spec.stock
            else graph.add("LoadNarrow", name=name, host=spec.host, config=config)
        )
        setting = {
            "latent": [(batch, *shape[1:]) for shape in spec.latent],
            "text": spec.text,
            **spec.always,
            **spec.scenes.get(scene, {}),
        }
        node, _ = graph.add("Scene", setting=json.dumps(setting), nonce=uuid.uuid4().hex)
        sampler = {"cfg": spec.cfg if scene else 2.0} | sampler
        texts = (
            conditioning(graph, [node, 0], [node, 1]) if conditioning else ([node, 0], [node, 1])
        )
        sampled = graph.sample(self.chain(graph, model, steps), *texts, [node, 2], **sampler)
        graph.add("RigSave", value=sampled)
        graph.add("Inspect", nonce="", after=sampled, model=model)
        return graph

    def run(self, graph):
        outputs = self.server.run(graph.nodes, patience=300).outputs
        return Run(torch.load(outputs["RigSave"]["saved"][0]), outputs)

    def sample(self, *args, **kwargs):
        return self.run(self.workflow(*args, **kwargs))

    def decode(self, name, shape, devices=None, kind="BlockstrideVAEDecode"):
        graph = Graph()
        vae = graph.add("VAELoader", vae_name=name) if name == "pixel_space" else graph.vae(name)
        ours = {"config": self.config(graph, devices), "mode": "exact"} if devices else {}
        graph.add(
            "RigSave",
            value=graph.add(kind, samples=graph.latent(*shape, scale=1.0), vae=vae, **ours),
        )
        return self.run(graph)

    def on_ranks(self, make, *degrees):
        """`make(*steps)` builds a workflow.

        Returns its plain run, once two ranks have matched it.
        """
        plain = self.run(make())
        for one in degrees or ({"ulysses": 2}, {"cfg": 2}):
            spread = self.run(make(self.parallel(2, **one)))
            assert len(spread.report("ParallelConfig")["devices"]) == 2, spread.notices(
                "ParallelConfig"
            )
            assert spread.differs_by(plain) < 1e-4
        return plain

    def calibrate(self, graph, **inputs):
        """Runs a workflow with Calibrate Attention in its sampler's place, and
        returns the report.
        """
        sampler = {
            name: value
            for name, value in graph.nodes["KSampler"]["inputs"].items()
            if name != "seed"
        }
        nodes = {
            key: node
            for key, node in graph.nodes.items()
            if key not in ("KSampler", "RigSave", "Inspect")
        }
        nodes["it"] = {"class_type": "BlockstrideCalibrateAttention", "inputs": sampler | inputs}
        return self.server.run(nodes).reports()["it"]

    def ranks(self):
        """Not the workers that torch.compile starts, which end by themselves when idle."""
        children = psutil.Process(self.server.process.pid).children()
        return [child for child in children if "launcher.py" in " ".join(child.cmdline())]

    @staticmethod
    def config(graph, devices, **inputs):
        """`devices` may be a number of CPU ranks."""
        devices = devices if isinstance(devices, str) else ",".join(["cpu"] * devices)
        return [graph.add("BlockstrideParallelConfig", devices=devices, **inputs)[0], 1]

    @staticmethod
    def alter(graph, value, name, argument=None):
        return graph.add("Alter", value=value, how=json.dumps([name, argument]))

    @staticmethod
    def lora(name="wan_a", strength=1.0, kind="LoraLoaderModelOnly"):
        return kind, {"lora_name": f"{name}.safetensors", "strength_model": strength}

    @staticmethod
    def patch(name, **options):
        return "Patch", {"name": name, "options": json.dumps(options)}

    @staticmethod
    def windows(schedule, **changes):
        options = {
            "context_length": 2,
            "context_overlap": 1,
            "context_schedule": schedule,
            "context_stride": 1,
        }
        options |= {"closed_loop": False, "fuse_method": "pyramid", "dim": 2, "freenoise": False}
        options |= {
            "cond_retain_index_list": "",
            "latent_retain_index_list": "",
            "split_conds_to_windows": False,
        }
        return "ContextWindowsManual", options | {"causal_window_fix": False} | changes

    @staticmethod
    def parallel(ranks, **degrees):
        """Ulysses, unless told otherwise."""
        return "ParallelConfig", {
            "devices": ",".join(["cpu"] * ranks),
            **(degrees or {"ulysses": ranks}),
        }

    @staticmethod
    def controlnet(graph, positive, negative, name="flux", vae=None):
        net = graph.add("ControlNetLoader", control_net_name=f"{name}.safetensors")
        image = graph.add("EmptyImage", width=112, height=80, batch_size=1, color=0x40A0F0)
        span = {"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0} | (
            {"vae": graph.vae(vae)} if vae else {}
        )
        node, _ = graph.add(
            "ControlNetApplyAdvanced",
            positive=positive,
            negative=negative,
            control_net=net,
            image=image,
            **span,
        )
        return [node, 0], [node, 1]

    @staticmethod
    def vace(graph, positive, negative):
        """Two contexts, so that the side blocks make two passes."""
        vae = graph.vae("wan")
        for colour, strength in ((0x40A0F0, 1.0), (0xF02010, 0.5)):
            video = graph.add("EmptyImage", width=80, height=48, batch_size=9, color=colour)
            size = {"width": 80, "height": 48, "length": 9, "batch_size": 1, "strength": strength}
            node, _ = graph.add(
                "WanVaceToVideo",
                positive=positive,
                negative=negative,
                vae=vae,
                control_video=video,
                **size,
            )
            positive, negative = [node, 0], [node, 1]
        return positive, negative


@pytest.fixture(scope="session", autouse=True)
def own_proofs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOCKSTRIDE_PROOFS", str(tmp_path_factory.mktemp("library") / "proofs.json"))
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    wan = {"dim": 96, "num_heads": 3, "ffn_dim": 128, "num_layers": 6, "text_dim": TEXT}
    models.flux(
        folder / "diffusion_models/flux.safetensors", heads=3, double=2, single=2, text=TEXT
    )
    for name, spec in MINIATURES.items():
        if hasattr(models.supported_models, spec.host):
            models.miniature(folder, name, spec)
    shutil.copy(train.FILE, folder / "diffusion_models")
    models.rough(folder / "diffusion_models/rough.safetensors")
    models.rough(folder / "diffusion_models/rougher.safetensors", 0.5)
    models.flux_controlnet(folder / "controlnet/flux.safetensors", heads=3, text=TEXT)
    models.wan(folder / "diffusion_models/wan.safetensors", **wan)
    models.wan(folder / "diffusion_models/vace.safetensors", vace_layers=3, **wan)
    models.wan(folder / "diffusion_models/one_head.safetensors", **wan | {"num_heads": 1})
    models.flux_vae(folder / "vae/flux.safetensors", 32, encoder=True)
    models.wan_vae(folder / "vae/wan.safetensors", 8)
    models.lora(folder / "loras/flux_a.safetensors", "double_blocks.0.img_attn.qkv", 1152, 384)
    models.lora(folder / "loras/flux_b.safetensors", "single_blocks.1.linear2", 384, 1920)
    models.lora(folder / "loras/wan_a.safetensors", "blocks.0.self_attn.v", 96, 96)
    models.lora(folder / "loras/wan_b.safetensors", "blocks.4.ffn.0", 128, 96)
    return folder


@pytest.fixture(scope="session")
def start_comfyui(tmp_path_factory, model_folder):
    def start(*flags, pack="blockstride", env=None, usual=FLAGS):
        base = tmp_path_factory.mktemp("comfyui")
        link(base / "models", model_folder)
        packs = {pack if name == "blockstride" else name: folder for name, folder in PACKS.items()}
        return Server(base, [*usual, *flags], packs, {"PYTHONPATH": QUICK_START} | (env or {}))

    return start


@pytest.fixture(scope="session")
def driver():
    return Comfy


@pytest.fixture(scope="session")
def comfy(start_comfyui):
    with start_comfyui("--cpu", "--preview-method", "latent2rgb") as server:
        yield Comfy(server)


class Products:
    """Counts what the linear layers multiply, here or on a pool's ranks.

    Probes of a module's rows are left out.
    """

    @staticmethod
    def start(rank=None):
        stock, counts = torch.nn.functional.linear, Counter()

        def linear(x, weight, *args, **kwargs):
            frame, names = sys._getframe(), set()
            while frame := frame.f_back:
                names.add(frame.f_code.co_name)
            counts["is_tokenwise" in names, bool(names & {"with_spec", "without_spec"})] += (
                x.numel() * len(weight)
            )
            return stock(x, weight, *args, **kwargs)

        linear.stock, linear.counts, torch.nn.functional.linear = stock, counts, linear

    @staticmethod
    def stop(rank=None):
        """Outside the blocks, and in them."""
        linear, torch.nn.functional.linear = (
            torch.nn.functional.linear,
            torch.nn.functional.linear.stock,
        )
        return linear.counts[False, False], linear.counts[False, True]

    @classmethod
    def here(cls, run):
        cls.start()
        try:
            result = run()
        finally:
            count = sum(cls.stop())
        return result, count

    @classmethod
    def largest_share(cls, pool, run, whole):
        """Returns the result, and the most that one rank did of the work in blocks."""
        start, stop = (
            types.FunctionType(job.__code__, {**globals(), "__name__": "__main__"})
            for job in (cls.start, cls.stop)
        )
        pool.call(dict.fromkeys(pool.workers, (start,)), lambda: None)
        try:
            result = run()
        finally:
            counts = pool.call(dict.fromkeys(pool.workers, (stop,)), lambda: None)
        return result, max(inside / (whole - outside) for outside, inside in counts if inside)


@pytest.fixture(scope="session")
def products():
    return Products


@pytest.fixture(scope="session")
def expected_splits():
    """By host, then by class: the split that it gets without a record."""
    hosts = json.loads((ROOT / "tests/free_splits.json").read_text("utf-8"))
    return {
        (host, name): split
        for host, some in hosts.items()
        for split, names in some.items()
        for name in names
    }


@pytest.fixture
def watch(tmp_path):
    """An attention override of another pack's kind, which logs who attends to what."""

    class Watch:
        def __init__(self):
            self.path = Path(tmp_path, f"calls{len(list(tmp_path.iterdir()))}")
            self.path.touch()

        def step(self, together=1):
            return Comfy.patch("watch", path=str(self.path), together=together)

        def layer(self, path):
            """Instead, logs the rows that one layer is given."""
            return Comfy.patch("watch_layer", path=str(self.path), layer=path)

        def work(self):
            """Instead, logs the multiplications of each block's linear layers."""
            return Comfy.patch("count_work", path=str(self.path))

        def on(self, graph, value):
            """Instead, logs the multiplications in a VAE, a CLIP or a ControlNet."""
            return Comfy.alter(graph, value, "log_layers", str(self.path))

        def by_process(self, figure="work"):
            total = Counter()
            for call in self.calls():
                total[call["pid"]] += call[figure]
            return +total

        def model(self):
            """Instead, logs the sigma of each model call."""
            return Comfy.patch("watch_model", path=str(self.path))

        def calls(self):
            return [json.loads(line) for line in self.path.read_text().splitlines()]

    return Watch
