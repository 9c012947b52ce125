"""VAEs, prompts and ControlNets that no stock node makes at a small size, and what other packs do
to them.
"""

import json
import os
import pkgutil
from contextlib import ExitStack
from unittest import mock

import comfy.controlnet
import comfy.latent_formats
import comfy.nested_tensor
import comfy.ops
import comfy.sd
import folder_paths
import torch

from .logs import log
from .sources import CPU, strings

HUNYUAN = {"decoder.conv_in.conv.weight": (1, 16), "post_quant_conv.weight": (1, 16)}
LTX = {
    "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight": (1024,),
    "encoder.down_blocks.1.conv.conv.bias": (1,),
}
SD = {
    "decoder.conv_in.weight": (512, 4),
    "post_quant_conv.weight": (4, 4),
    "decoder.up.3.upsample.conv.weight": (1,),
}
KEYS = {  # what ComfyUI knows each kind by
    "sd": SD,
    "flux2": SD
    | {
        "decoder.conv_in.weight": (512, 32),
        "post_quant_conv.weight": (32, 32),
        "bn.running_mean": (1,),
    },
    "hunyuan": HUNYUAN,
    "hunyuan15": {"decoder.conv_in.conv.weight": (1, 32)},
    "wan22": {
        "decoder.middle.0.residual.0.gamma": (1,),
        "decoder.upsamples.0.upsamples.0.residual.2.weight": (1,),
    },
    "ltx": LTX,
    "ltx_noisy": LTX,
    "minimax": {
        "decoder.transformer_blocks.0.scale1": (1,),
        "encoder.down.5.block.0.conv1.weight": (1,),
    },
    "svd": {"decoder.mid.block_1.mix_factor": (1,)},
}


def seeded(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        new = torch.randn(weight.shape, generator=generator)
        if name.endswith(
            ("bias", "table", "mean-of-means", "running_mean", "tokens", "scale1", "scale2")
        ):
            weight.copy_(0.1 * new)
        elif weight.ndim < 2 or name.endswith("gamma"):
            weight.copy_(1 + 0.1 * new.abs())
        else:
            weight.copy_(
                new
                * weight[0].numel() ** -0.5
                * (0.4 if "conv_out" in name or "head" in name else 1)
            )
    return model


def narrowed(value):
    if not isinstance(value, dict):
        return value
    small = {"ch": 32, "num_res_blocks": 1, "block_out_channels": [32, 32, 64, 64, 64]}
    return {name: small.get(name) or narrowed(one) for name, one in value.items()}


def ltx_config(noisy):
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    config = VideoVAE.get_default_config(None, 1 if noisy else 2)
    for name, settings in (*config["encoder_blocks"], *config["decoder_blocks"]):
        if name == "res_x":
            settings["num_layers"] = 1
    return config | {
        "encoder_base_channels": 16,
        "decoder_base_channels": 16,
        "timestep_conditioning": noisy,
    }


class NarrowVAE:
    """ComfyUI sets the VAE up as it does the real one, but its inner model is built narrow."""

    RETURN_TYPES, FUNCTION, INPUT_TYPES = ("VAE",), "run", strings("name")

    def run(self, name):
        name = name.split()[0]

        def narrow(path, change):
            stock = pkgutil.resolve_name(path)
            return mock.patch(path, lambda **kwargs: stock(**change(kwargs)))

        changes = dict.fromkeys(("comfy.sd.AutoencoderKL", "comfy.sd.AutoencodingEngine"), narrowed)
        changes["comfy.ldm.wan.vae2_2.WanVAE"] = lambda kwargs: kwargs | {"dim": 8, "dec_dim": 8}
        if name == "minimax":
            changes["comfy.ldm.minimax.vae.MiniMaxH3VideoVAE"] = lambda _: {
                "ch": 32,
                "ch_mult": [1] * 6,
                "num_res_blocks": 1,
                "tile_size": 64,
                "tile_overlap_min": 16,
            }
            changes["comfy.ldm.minimax.vae.ViT3DDecoder"] = lambda kwargs: (
                kwargs | {"num_layers": 1, "heads": 2}
            )
        metadata = (
            {"config": json.dumps({"vae": ltx_config(name == "ltx_noisy")})}
            if "ltx" in name
            else None
        )
        with ExitStack() as stack:
            for path, change in changes.items():
                stack.enter_context(narrow(path, change))
            stack.enter_context(
                mock.patch.object(torch.nn.Module, "load_state_dict", lambda *_, **__: ([], []))
            )
            vae = comfy.sd.VAE(
                {key: torch.empty(shape) for key, shape in KEYS[name].items()}, metadata=metadata
            )
        seeded(vae.first_stage_model)
        return (vae,)


def log_layers(model, path):
    """Logs the multiplications in each call of its convolutions and linear layers, wherever they
    then run.
    """

    class Logged:
        def __call__(self, *args, **kwargs):
            output = super().__call__(*args, **kwargs)
            log(path, work=output.numel() * self.weight[0].numel())
            return output

    kinds = {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd):
            layer.__class__ = kinds.setdefault(
                type(layer), type("Logged", (Logged, type(layer)), {})
            )


def run_out_of_memory(model, rows):
    """On a rank, on any input with more rows than these."""
    host = os.getpid()

    class Short(type(model.decoder.conv1)):
        def __call__(self, x, *args):
            if x.shape[-2] > rows and os.getpid() != host:
                raise torch.OutOfMemoryError("the planted shortage")
            return super().__call__(x, *args)

    model.decoder.conv1.__class__ = Short


def brighten(model):
    """As a later ComfyUI might, after the decoder's last layer."""

    def decode(self, z):
        return stock(self, z) + 0.25

    stock = type(model).decode
    decode = type(decode)(decode.__code__, {"__name__": "comfy.later"}, closure=decode.__closure__)
    model.__class__ = type("Later", (type(model),), {"decode": decode, "__module__": "comfy.later"})


def disguise(model):
    """As another pack's model, of 64 MB."""
    model.__class__ = type("Theirs", (type(model),), {})
    model.register_buffer("ballast", torch.zeros(2**24))


class Alter:
    """Changes the model in a VAE, a CLIP or a ControlNet for good, so give it one of its own."""

    RETURN_TYPES, FUNCTION = ("*",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "how": ("STRING", {})}}

    def run(self, value, how):
        (name, argument), patcher = (
            json.loads(how),
            getattr(value, "patcher", None) or value.control_model_wrapped,
        )
        if name == "set":
            vars(value).update(argument)
        elif name == "estimate":
            value.memory_used_decode = lambda shape, dtype: argument * shape[-2] * shape[-1]
        elif name == "no_masks":
            patcher.model.t5base.enable_attention_masks = False
        else:
            globals()[name](patcher.model, *[argument] * (argument is not None))
            patcher.cached_patcher_init, patcher.size = None, 0
        return (value,)


class Edit:
    """Changes a loaded VAE, CLIP or ControlNet in place, and leaves its loader's
    recipe as it was.
    """

    RETURN_TYPES, FUNCTION = ("*",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "what": ("STRING", {})}}

    def run(self, value, what):
        model = (getattr(value, "patcher", None) or value.control_model_wrapped).model
        for module in model.modules():
            if what == "seamless" and isinstance(module, torch.nn.Conv2d):
                module.padding_mode = "circular"
            elif what == "eps" and hasattr(module, "eps"):
                module.eps = 0.5
            elif what == "numbers" and getattr(getattr(module, "weight", None), "ndim", 0) > 1:
                module.weight.data.view(-1)[1] += 0.5
        return (value,)


class SeededDecode:
    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT", {}), "vae": ("VAE", {})}}

    def run(self, samples, vae):
        torch.manual_seed(7)
        pixels = vae.decode(samples["samples"]).flatten(0, 1)
        return (
            pixels + torch.rand(()),
        )  # the next node must also find the generator as a plain decode leaves it


class WithSound:
    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT", {})}}

    def run(self, samples):
        return (
            {
                "samples": comfy.nested_tensor.NestedTensor(
                    [samples["samples"], torch.ones(1, 8, 5, 16)]
                )
            },
        )


class ChunkBytes:
    """Has LTX's VAE cut time as it does on long videos."""

    RETURN_TYPES, FUNCTION, INPUT_TYPES, OUTPUT_NODE = (), "run", strings("size"), True

    def run(self, size):
        from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx

        ltx.MIN_CHUNK_SIZE = ltx.MAX_CHUNK_SIZE = int(size)
        return {}


class LoadT5:
    """CLIPLoader, for a T5 of a size that it does not know."""

    RETURN_TYPES, FUNCTION, INPUT_TYPES = ("CLIP",), "run", strings("name", "config")

    def run(self, name, config):
        options = {"t5base_model_config": json.loads(config), "dtype": torch.float32}
        return (
            comfy.sd.load_clip(
                [folder_paths.get_full_path("text_encoders", name)], model_options=options
            ),
        )


class EncodeWithPicture:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"clip": ("CLIP", {}), "image": ("IMAGE", {})}}

    def run(self, clip, image):
        return (clip.encode_from_tokens_scheduled(clip.tokenize("a red house", images=[image])),)


class NarrowControl:
    """ControlNetLoader, at the miniatures' widths."""

    RETURN_TYPES, FUNCTION, INPUT_TYPES = (
        ("CONTROL_NET",),
        "run",
        strings("name", "config", "nonce"),
    )

    def run(self, name, config, nonce):
        config, kind = json.loads(config), comfy.controlnet.ControlNet
        build = {"operations": comfy.ops.disable_weight_init, "dtype": torch.float32, "device": CPU}
        settings = {
            "compression_ratio": 1,
            "latent_format": comfy.latent_formats.SD3(),
            "load_device": CPU,
        }
        if name == "flux_union":
            model = comfy.ldm.flux.controlnet.ControlNetFlux(
                True, 4, control_latent_channels=16, **config, **build
            )
            settings["extra_conds"] = ["y", "guidance"]
        elif name == "flux":
            model, settings = (
                comfy.ldm.flux.controlnet.ControlNetFlux(**config, **build),
                {"load_device": CPU},
            )
            settings["extra_conds"] = ["y", "guidance"]
        elif name == "qwen":
            model = comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel(**config, **build)
        elif name == "sd3":
            model = comfy.cldm.mmdit.ControlNet(num_blocks=2, patch_size=2, **config, **build)
        elif name == "unet":
            model, settings = (
                comfy.cldm.cldm.ControlNet(hint_channels=3, **config, **build),
                {"load_device": CPU},
            )
        else:
            kind = comfy.controlnet.ControlNetSD35
            model = comfy.cldm.dit_embedder.ControlNetEmbedder(
                None, 2, 16, 64, 3, 768, 2, 3, name == "sd35_y", **build
            )
        return (kind(seeded(model), **settings),)


NODES = (
    Edit,
    NarrowVAE,
    Alter,
    SeededDecode,
    WithSound,
    ChunkBytes,
    LoadT5,
    EncodeWithPicture,
    NarrowControl,
)
