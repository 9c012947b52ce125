"""The one place that reaches into the private parts of diffusers, transformers, peft and
accelerate.
"""

from typing import Any

from diffusers.models.attention_dispatch import _AttentionBackendRegistry

# tests/hosts/diffusers/test_compat.py fails when one of the libraries changes a name below.

ATTENTION_BACKEND = "_attention_backend"
"""The attribute that holds an attention processor's backend. No public call reads it."""
PARALLEL_CONFIG = "_parallel_config"
"""The attribute that a processor hands on as `parallel_config` to attention that spans ranks."""
DIFFUSERS_HOOK_REGISTRY = "_diffusers_hook"
"""The attribute that holds diffusers' hooks on a module. A rank's copy must leave it behind."""

ACCELERATE_HOOK = "_hf_hook"
"""The attribute that holds accelerate's hook, the only sign of how a module is offloaded."""
FORWARD_UNDER_ACCELERATE = "_old_forward"
"""The attribute in which accelerate keeps the `forward` that its hook has replaced."""

OUTPUT_HOOKS_INSTALLED = "_output_capturing_hooks_installed"
"""The flag by which transformers hooks a model only once. A copy without the hooks must lack it."""

ACTIVE_ADAPTERS = "_active_adapter"
"""The attribute that names a peft layer's active adapters. The public property can't be written."""
ADAPTERS_DISABLED = "_disable_adapters"
"""The flag that switches a peft layer's adapters off. The public property can't be written."""


def active_attention_backend() -> Any:
    """Return the backend of processors that have none of their own. diffusers can only set it."""
    backend, _ = _AttentionBackendRegistry.get_active_backend()
    return backend


def last_guidance_scale(pipe: Any) -> float:
    """Return the guidance of a pipeline's latest call, or 1. Not all have a property for it."""
    return getattr(pipe, "_guidance_scale", 1.0)


def records_outputs(model: Any) -> bool:
    """Return whether transformers collects this model's hidden states by hooks.

    It learns where to put them only when an instance of the class is constructed, and so not in a
    process that has merely unpickled one.
    """
    return hasattr(model, "_can_record_outputs")


EXECUTION_DEVICE_PROPERTY = "_execution_device"
"""Where a pipeline puts its inputs. It would follow parts that wait in RAM, and has no setter."""
