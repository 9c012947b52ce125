"""Gives an upscale model one more layer that watches or misbehaves, and makes views of images."""

import copy
import json
import os

import torch
from comfy.model_patcher import ModelPatcher

from .logs import log


class Probe(torch.nn.Module):
    def __init__(self, name, argument):
        super().__init__()
        self.name, self.argument = name, argument

    def forward(self, x):
        if self.name == "log_tiles":
            log(self.argument, tiles=len(x))
        if self.name == "fail_outside" and os.getpid() != self.argument:
            raise ValueError("the planted fault")
        if self.name == "lack_memory_for_large_tiles" and x.shape[-2] > 256:
            raise torch.OutOfMemoryError("the planted shortage")
        if self.name == "mix_the_batch":
            return x + 0.1 * (x - x.mean(0))
        return (x + 300) - 300 if self.name == "lose_digits" else x


class AlterUpscale:
    RETURN_TYPES, FUNCTION = ("*",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "how": ("STRING", {})}}

    def run(self, value, how):
        name, argument = json.loads(how)
        if torch.is_tensor(value):
            views = {
                "later_frames": value[1:3],
                "crop": value[:, 5:, 3:],
                "channels_first": value.movedim(-1, 1).contiguous().movedim(1, -1),
            }
            return (views[name],)
        altered = copy.copy(value)
        altered._model = copy.deepcopy(value.model)
        altered.model.body.append(Probe(name, argument))
        if hasattr(value, "patcher"):
            altered.patcher = ModelPatcher(altered.model, value.device, value.device)
        return (altered,)
