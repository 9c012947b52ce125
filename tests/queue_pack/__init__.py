"""Nodes with the habits that make it unsafe to run another pack's node out of its turn."""

import importlib
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import comfy.k_diffusion.sampling
import comfy.sample
import comfy.sampler_helpers
import comfy.samplers
import folder_paths
import latent_preview
import torch
from comfy_api.latest import io

IS_WORKER = sys.argv[0].endswith("launcher.py")
RUNS = {"global": 0}


def node(outputs, **inputs):
    def describe(cls):
        required = {name: (link_type, {}) for name, link_type in inputs.items()}
        cls.INPUT_TYPES = classmethod(lambda cls: {"required": required})
        cls.RETURN_TYPES, cls.FUNCTION = outputs, "run"
        NODE_CLASS_MAPPINGS[cls.__name__] = cls
        return cls

    return describe


NODE_CLASS_MAPPINGS = {}


@node((), image="IMAGE", path="STRING", seconds="FLOAT")
class Gate:
    """Holds ComfyUI's own process for some seconds, and for as long as a file exists."""

    OUTPUT_NODE = True

    def run(self, image, path, seconds):
        time.sleep(seconds)
        while path and Path(path).exists():
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.02)
        return ()


@node(("LATENT",), latent="LATENT", seed="INT")
class CountingLatent:
    """Stands for a loader of a folder's next picture. It takes no model."""

    runs = 0

    def run(self, latent, seed):
        CountingLatent.runs += 1
        return ({"samples": latent["samples"] + CountingLatent.runs},)


@node(("INT",), seed="INT")
class Seed:
    def run(self, seed):
        return (seed,)


@node(("MODEL",), model="MODEL", scale="FLOAT")
class ScalePrediction:
    def run(self, model, scale):
        model = model.clone()
        model.set_model_sampler_post_cfg_function(lambda args: scale * args["denoised"])
        return (model,)


@node((), model="MODEL", scale="FLOAT")
class EditInPlace:
    OUTPUT_NODE = True

    def run(self, model, scale):
        model.model.diffusion_model.head.head.weight.data.mul_(scale)
        return ()


@node(("MODEL",), model="MODEL", scale="FLOAT", seed="INT")
class PatchInPlace:
    """Stands for a LoRA loader that merges into the loaded weights, and not into a clone."""

    def run(self, model, scale, seed):
        model.model.diffusion_model.head.head.weight.data.mul_(scale)
        return (model,)


@node((), on="BOOLEAN")
class PatchComfyUI:
    OUTPUT_NODE = True
    stock = staticmethod(comfy.sample.prepare_noise)

    def run(self, on):
        def prepare_noise(*args, **kwargs):
            return -PatchComfyUI.stock(*args, **kwargs)

        comfy.sample.prepare_noise = prepare_noise if on else PatchComfyUI.stock
        return ()


PRESET = {"sampler": "euler"}


def sample_preset(*args, **kwargs):
    return getattr(comfy.k_diffusion.sampling, f"sample_{PRESET['sampler']}")(*args, **kwargs)


if os.environ.get("HABITS_SAMPLER"):  # every worker imports a pack that changes ComfyUI
    comfy.k_diffusion.sampling.sample_preset = sample_preset
    comfy.samplers.KSampler.SAMPLERS.append("preset")


@node((), sampler="STRING")
class SetPreset:
    OUTPUT_NODE = True

    def run(self, sampler):
        PRESET["sampler"] = sampler
        return ()


def finisher(habit):
    """Register a node that takes a model, and brightens a picture by what `habit` gives."""

    def run(self, image, model, argument):
        return ((image + 0.01 * (habit(self, argument) or 0)).clamp(0, 1),)

    cls = type(habit.__name__, (), {"run": run, "runs": 0, "last": None})
    return node(("IMAGE",), image="IMAGE", model="MODEL", argument="STRING")(cls)


@finisher
def does_nothing_else(self, argument):
    return 1


@finisher
def counts_on_itself(self, argument):
    self.runs += 1
    return self.runs // 3


@finisher
def counts_in_a_global(self, argument):
    RUNS["global"] += 1
    return RUNS["global"] // 3


@finisher
def appends_to_a_file(self, path):
    try:
        with open(path, "a") as file:
            file.write(f"{os.getpid()}\n")
    except OSError:
        pass


@finisher
def saves_a_tensor(self, folder):
    torch.save(torch.zeros(1), os.path.join(folder, f"{os.getpid()}.pt"))


@finisher
def calls_a_service(self, port):
    socket.create_connection(("127.0.0.1", int(port))).close()


@finisher
def starts_a_program(self, folder):
    subprocess.run([sys.executable, "-S", "-c", f"open({folder!r} + '/{os.getpid()}', 'w')"])


@finisher
def counts_the_outputs(self, argument):
    return len(os.listdir(folder_paths.get_output_directory())) % 7


@finisher
def reads_a_file(self, path):
    return len(Path(path).read_text())


@node((), image="IMAGE", path="STRING")
class WriteAfterwards:
    OUTPUT_NODE = True

    def run(self, image, path):
        with open(path, "a") as file:
            file.write("x")
        return ()


@finisher
def differs_by_process(self, argument):
    return 5 * IS_WORKER


@finisher
def fails_in_a_worker(self, argument):
    if IS_WORKER and argument == "memory":
        raise torch.OutOfMemoryError("planted")
    if IS_WORKER and argument == "exit":
        os._exit(9)


@finisher
def gives_nan(self, argument):
    return float("nan")


class Unwatchable:
    @property
    def __class__(self):
        raise RuntimeError("planted")


@finisher
def holds_an_odd_object(self, argument):
    self.last = Unwatchable()


@finisher
def counts_on_a_branch(self, argument):
    self.runs += 1
    return self.runs


class WithSchema(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        inputs = [io.Image.Input("image"), io.Model.Input("model"), io.String.Input("argument")]
        return io.Schema("WithSchema", inputs=inputs, outputs=[io.Image.Output()])

    @classmethod
    def execute(cls, image, model, argument):
        return io.NodeOutput((image + 0.01).clamp(0, 1))


NODE_CLASS_MAPPINGS["WithSchema"] = WithSchema


class AnySwitch:
    RETURN_TYPES = ("*",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        lazy = ("*", {"lazy": True})
        return {"required": {"choice": ("STRING", {}), "first": lazy, "second": lazy}}

    def check_lazy_status(self, choice, **branches):
        return [choice]

    def run(self, choice, **branches):
        return (branches[choice],)


NODE_CLASS_MAPPINGS["AnySwitch"] = AnySwitch


class WrappedPicture:
    """Passes for a picture, but can't be unpickled."""

    def __init__(self, picture):
        self.picture = picture

    def __getattr__(self, name):
        return getattr(self.picture, name)


if os.environ.get("HABITS_WRAPPED_PREVIEWS"):
    stock_decode = latent_preview.Latent2RGBPreviewer.decode_latent_to_preview

    def decode_latent_to_preview(self, latent):
        return WrappedPicture(stock_decode(self, latent))

    latent_preview.Latent2RGBPreviewer.decode_latent_to_preview = decode_latent_to_preview


if IS_WORKER and os.environ.get("HABITS_SLOW_IMPORT"):
    time.sleep(1)


if os.environ.get("HABITS_SMALL_CARDS"):
    # Each CPU rank stands for a slow card with room for most of the demo's model.
    package = next(name for name in sys.modules if name.endswith(".core.workers.pool"))[:-5]
    survey = importlib.import_module(f"{package}.survey")
    nominal_machine = survey.nominal_machine

    def small_cards(devices, dtype, memory=None):
        machine = nominal_machine(devices, dtype, lambda device: 0)
        facts = {"memory": 9e6, "alone": 1e9, "together": 1e9, "upload": 1e5}
        cards = [replace(card, **facts) for card in machine.cards]
        apart = [replace(card, device=f"cpu:{index}") for index, card in enumerate(cards)]
        return replace(machine, cards=tuple(apart if memory else cards))

    survey.nominal_machine = small_cards
    root = package.removesuffix(".core.workers")
    importlib.import_module(f"{root}.hosts.comfy.ranks.machine").measured = small_cards
    comfy.sampler_helpers.estimate_memory = lambda *args: (0, 0)
