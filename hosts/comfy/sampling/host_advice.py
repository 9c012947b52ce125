"""What ComfyUI's side can offer a user who wants more than Accelerate has gained."""

from functools import partial

from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher

from ....core.comm import cards
from ....core.policy.next_step import HostAdvice
from ....core.policy.presets import EXACT, Preset
from ..baking.advice import bake_advice
from ..install import hidden_cards
from ..ranks import pool


def host_advice(patcher: ModelPatcher, preset: Preset) -> HostAdvice:
    return HostAdvice(
        hidden_cards=_hidden_cards,
        baking=partial(bake_advice, patcher),
        queueing=partial(_queueing, preset),
        second_card=_second_card,
    )


def _hidden_cards() -> str:
    """Advise only where ComfyUI hides cards by itself. Otherwise the user has chosen that."""
    if len(pool.gpus()) != 1 or args.cuda_device is not None:
        return ""
    flags = " ".join(hidden_cards.required_flags(pool.COMFYUI_FOLDER))
    return f"To use your other GPUs, start ComfyUI with {flags}." if flags else ""


def _queueing(preset: Preset) -> str:
    is_spread_already = pool.POOL.kept_devices is not None
    if args.cache_none or is_spread_already or not preset.works_ahead:
        return ""
    layout, _ = pool.fit(preset.config)
    names = [cards.properties(gpu).name for gpu in pool.gpus() if gpu in layout.devices]
    if preset.quality == EXACT and names and names.count(names[0]) == 1:  # it needs a like card
        return ""
    return "To gain more, queue several prompts at once, so that each GPU takes its own."


def _second_card() -> str:
    return "" if args.cache_none else "Only a second GPU would gain more, by sharing your queue."
