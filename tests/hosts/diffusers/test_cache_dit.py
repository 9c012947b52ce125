"""cache-dit is the oracle: on the same weights and with plain settings, the same
blocks must run.
"""

import cache_dit
import pytest
import torch

import blockstride
from blockstride.demo import vocabulary
from blockstride.testbed import pipelines


def blocks_run(name, enable):
    """The result, and for each step the blocks whose attention ran."""
    pipe, steps = pipelines.demo() if name == "demo" else pipelines.MINIATURES[name].build(), [[]]
    layers = [
        one
        for path, one in pipe.transformer.named_modules()
        if path.endswith(("attn.to_q", "attn1.to_q"))
    ]
    for index, layer in enumerate(layers):
        layer.register_forward_hook(lambda *_, index=index: steps[-1].append(index))
    enable(pipe)
    call = {
        "num_inference_steps": 24,
        "callback_on_step_end": lambda *given: steps.append([]) or {},
    }
    if name == "demo":
        text = vocabulary.embed("a red house on grass at noon")[None]
        call |= {"prompt_embeds": text, "negative_prompt_embeds": None, "guidance_scale": 1.0}
        return pipelines.MINIATURES["wan"].run(
            pipe, **call, height=128, width=128, num_frames=1
        ), steps[:-1]
    return pipelines.MINIATURES[name].run(pipe, **call, true_cfg_scale=1.0), steps[:-1]


@pytest.mark.slow(unless=["demo-False-0.2-3-2", "flux1-False-0.6-1-0", "flux1-True-0.3-1-0"])
@pytest.mark.parametrize(
    ("name", "prune", "threshold", "first", "last"),
    [
        ("demo", False, 0.08, 1, 0),
        ("demo", False, 0.2, 3, 2),
        ("demo", True, 0.05, 1, 0),
        ("demo", True, 0.12, 2, 1),
        ("flux1", False, 0.6, 1, 0),
        ("flux1", True, 0.3, 1, 0),
    ],
)
def test_we_skip_exactly_what_cache_dit_skips(name, prune, threshold, first, last):
    def theirs(pipe):
        config = (cache_dit.DBPruneConfig if prune else cache_dit.DBCacheConfig)(
            Fn_compute_blocks=first,
            Bn_compute_blocks=last,
            residual_diff_threshold=threshold,
            max_warmup_steps=3,
            enable_separate_cfg=False,
        )
        cache_dit.enable_cache(pipe, cache_config=config)
        undo.append(pipe)

    def ours(pipe):
        enable = blockstride.enable_pruning if prune else blockstride.enable_cache
        enable(
            pipe,
            threshold=threshold,
            first_blocks=first,
            last_blocks=last,
            warmup_steps=3,
            forecast="none",
        )

    undo = []
    try:
        expected, their_steps = blocks_run(name, theirs)
    finally:
        cache_dit.disable_cache(*undo)  # it patches the pipeline's class
    result, our_steps = blocks_run(name, ours)
    assert our_steps == their_steps
    assert len({len(step) for step in our_steps[3:]}) > 1, "some steps must skip more than others"
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
