"""The peak memory and the time of one real block, with its MLP whole and in chunks."""

import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from ..testbed import models  # isort: skip  (it sets ComfyUI's flags)

import torch
from comfy.ldm.wan.model import WanModel
from comfy.ops import disable_weight_init

from ..core.base.model_call import Constraints
from ..core.optimizations.chunks import ChunksRunner
from ..core.runtime.adapter import ForwardPass
from ..hosts.comfy.models.spec_lookup import spec_of
from .memory import Peak


def measured(tokens: int) -> dict[str, float]:
    """Chunks leave attention alone, so each query meets only a few keys here.

    That overstates what they add.
    """
    torch.set_num_threads(1)
    model = WanModel(
        dim=1536, num_heads=12, ffn_dim=8960, num_layers=1, operations=disable_weight_init
    )
    model.load_state_dict(models.randomised(model))
    adapter = SimpleNamespace(fetched=lambda module: nullcontext())
    spec = spec_of(model)[0]
    engine: Any = SimpleNamespace(model=model, spec=spec, adapter=adapter, uncompiled=set())
    in_chunks = ChunksRunner(engine)
    x = torch.randn(1, tokens, 1536)
    text = torch.randn(1, 512, 1536)
    rope = model.rope_encode(tokens // 1600, 80, 80, device="cpu", dtype=torch.float32)

    def attend(stock: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(q, k[:, :512], v[:, :512], *args, **kwargs)

    def whole(forward_pass: Any = None) -> Any:
        options = {"optimized_attention_override": attend}
        return model.blocks[0](
            x, torch.zeros(1, 1, 6, 1536), rope, text, transformer_options=options
        )

    def run(block: Any) -> tuple[float, int]:
        with torch.inference_mode(), Peak() as tracker:
            start = time.perf_counter()
            block()
            return time.perf_counter() - start, tracker.bytes - x.nbytes

    forward_pass = ForwardPass(engine, Constraints(), spec, 0, 1)
    plain, plain_peak = run(whole)
    chunked, peak = run(partial(in_chunks.around, None, forward_pass, whole))
    return {
        "plain MB": plain_peak / 1e6,
        "percent added": 100 * (chunked / plain - 1),
        "share of the plain peak": peak / plain_peak,
    }
