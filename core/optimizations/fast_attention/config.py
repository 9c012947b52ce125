"""Turns what a user gives to Fast Attention into the config of one of its two methods."""

from ...attention.sparse import SparseSettings
from ...base.plan_format import is_blank
from ...runtime.optimization import OptimizationConfig
from .adaptive import SparseAttention
from .plan import AttentionPlan
from .settings import METHODS, FastAttentionSettings
from .windowed import FastAttention


def fast_attention_config(
    method: str, keep: float, plan: str, memory_gb: float, store: str
) -> OptimizationConfig:
    """Return the config for the node's inputs, or for the arguments of the library's function."""
    name = method.replace("\ufeff", "").strip().lower()
    if name not in METHODS:
        raise ValueError(f"method is {method[:40]!r}. Choose {' or '.join(METHODS)}.")
    if name == "adaptive":
        return OptimizationConfig(SparseAttention, SparseSettings(keep))
    parsed_plan = None if is_blank(plan) else AttentionPlan.from_json(plan)
    return OptimizationConfig(FastAttention, FastAttentionSettings(parsed_plan, memory_gb, store))
