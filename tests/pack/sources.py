"""Models and conditionings that no stock node makes at a small size."""

import importlib
import json
from types import SimpleNamespace
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import comfy.ops
import comfy.sd
import comfy.supported_models
import comfy.utils
import folder_paths
import torch

CPU = torch.device("cpu")


def strings(*names):
    return classmethod(lambda cls: {"required": dict.fromkeys(names, ("STRING", {}))})


def model_file(name):
    return folder_paths.get_full_path("diffusion_models", f"{name}.safetensors")


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(std=0.1, generator=generator)
    return comfy.model_patcher.ModelPatcher(model, CPU, CPU)


def load_narrow(path, host, config, disable_dynamic=False):
    importlib.import_module("comfy.stand_ins")
    settings = getattr(comfy.supported_models, host)(config)
    settings.unet_config |= {
        name: one for name, one in config.items() if name in settings.unet_config
    }
    settings.set_inference_dtype(torch.float32, None)
    weights = comfy.utils.load_torch_file(path)
    settings.quant_config = comfy.utils.detect_layer_quantization(weights, "")
    with mock.patch.object(torch.nn.Module, "load_state_dict"):
        model = settings.get_model({})
    for name, part in model.named_children():
        if name.endswith("embedder"):
            randomised(part)
    model.diffusion_model.load_state_dict(weights)
    patcher = comfy.model_patcher.ModelPatcher(
        model, comfy.model_management.get_torch_device(), CPU
    )
    patcher.cached_patcher_init = load_narrow, (path, host, config)
    return patcher


class LoadNarrow:
    RETURN_TYPES, FUNCTION, INPUT_TYPES = ("MODEL",), "run", strings("name", "host", "config")

    def run(self, name, host, config):
        return (load_narrow(model_file(name), host, json.loads(config)),)


class LoadAs:
    """UNETLoader, with any dtype."""

    RETURN_TYPES, FUNCTION, INPUT_TYPES = ("MODEL",), "run", strings("name", "dtype")

    def run(self, name, dtype):
        return (comfy.sd.load_diffusion_model(model_file(name), {"dtype": getattr(torch, dtype)}),)


class SmallUNet:
    RETURN_TYPES, FUNCTION, INPUT_TYPES = ("MODEL",), "run", strings()

    def run(self):
        sizes = {
            "in_channels": 4,
            "out_channels": 4,
            "model_channels": 32,
            "channel_mult": [1],
            "num_res_blocks": [1],
        }
        sizes |= {
            "transformer_depth": [1],
            "transformer_depth_output": [1, 1],
            "transformer_depth_middle": 1,
        }
        sizes |= {
            "image_size": 32,
            "dtype": torch.float32,
            "context_dim": 16,
            "use_spatial_transformer": True,
        }
        return (randomised(comfy.supported_models.SD15(sizes | {"legacy": False}).get_model({})),)


class ControlPatch:
    """ModelPatchLoader, at the miniatures' widths."""

    RETURN_TYPES, FUNCTION, INPUT_TYPES = ("MODEL_PATCH",), "run", strings("spec")

    def run(self, spec):
        import comfy.ldm.lumina.controlnet
        from comfy_extras import nodes_model_patch

        build = {"operations": comfy.ops.manual_cast, "dtype": torch.float32}
        if spec == "qwen":
            model = nodes_model_patch.QwenImageBlockWiseControlNet(num_layers=3, dim=96, **build)
        elif spec == "z_image":
            sizes = {
                "dim": 288,
                "n_heads": 6,
                "n_kv_heads": 6,
                "ffn_dim_multiplier": 1.0,
                "n_control_layers": 15,
            }
            model = comfy.ldm.lumina.controlnet.ZImage_Control(**sizes, **build)
        else:
            sizes = {"conv_out_dim": 96, "dim": 96, "ffn_dim": 96, "num_layers": 3, "num_heads": 3}
            model = comfy.ldm.wan.uni3c.WanUni3CControlnet(
                **sizes, time_embed_dim=96, out_proj_dim=96, **build
            )
        return (randomised(model),)


class Scene:
    RETURN_TYPES, FUNCTION = ("CONDITIONING", "CONDITIONING", "LATENT"), "run"
    INPUT_TYPES = strings("setting", "nonce")

    def run(self, setting, nonce):
        generator = torch.Generator().manual_seed(0)

        def noise(*shape):
            return torch.randn(shape, generator=generator)

        def tensors(value):
            if "clip_vision" in value:
                states = noise(*value["clip_vision"])
                return SimpleNamespace(penultimate_hidden_states=states, last_hidden_state=states)
            return (
                noise(*value["noise"])
                if "noise" in value
                else torch.tensor(value["values"])
                if "values" in value
                else value
            )

        extras = json.loads(setting, object_hook=tensors)
        (picture, *sound), width = (
            [noise(*shape) for shape in extras.pop("latent")],
            extras.pop("text"),
        )
        masked, guide = extras.pop("mask", None), extras.pop("guide", None)
        texts = [
            [[noise(1, 7, width), {"pooled_output": noise(1, 768), **extras}]] for _ in range(2)
        ]
        mask = torch.ones_like(picture[:, :1]) if masked or guide else None
        if masked:
            mask[:, :, 0, : None if masked == "frames" else 2] = 0.3
        if guide:
            from comfy_extras.nodes_lt import LTXVAddGuide, _append_guide_attention_entry

            frame = noise(*picture[:, :, :1].shape)
            *texts, picture, mask = LTXVAddGuide.append_keyframe(
                *texts, 8, picture, mask, frame, guide, (8, 32, 32)
            )
            texts = _append_guide_attention_entry(
                *texts, frame[0, 0].numel(), list(frame.shape[2:]), strength=guide
            )

        def nested(*parts):
            return comfy.nested_tensor.NestedTensor(parts) if sound else parts[0]

        masks = {} if mask is None else {"noise_mask": nested(mask, *map(torch.ones_like, sound))}
        return *texts, {"samples": nested(picture, *sound), **masks}
