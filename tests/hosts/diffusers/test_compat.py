"""The private parts that hosts/diffusers/compat.py names still mean what it says."""

import pytest
import torch
from diffusers.hooks import HookRegistry
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend
from diffusers.models.transformers import transformer_wan
from torch import nn

from blockstride.hosts.diffusers import compat
from blockstride.testbed.pipelines import MINIATURES


@pytest.fixture
def attention():
    processor = transformer_wan.WanAttnProcessor()
    return transformer_wan.WanAttention(dim=8, heads=2, dim_head=4, processor=processor)


@pytest.fixture
def lora_layer():
    peft = pytest.importorskip("peft")
    model = nn.Sequential(nn.Linear(4, 4))
    for name in ("first", "second"):
        config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model, name)
    return model[0]


def test_a_chosen_backend_is_stored_on_the_processor(attention):
    attention.set_attention_backend("native")
    assert vars(attention.processor)[compat.ATTENTION_BACKEND] is AttentionBackendName.NATIVE


@pytest.mark.parametrize(
    ("attribute", "argument"),
    [(compat.ATTENTION_BACKEND, "backend"), (compat.PARALLEL_CONFIG, "parallel_config")],
)
def test_a_processor_hands_its_settings_to_the_dispatcher(
    monkeypatch, attention, attribute, argument
):
    received = {}

    def dispatch(query, *args, **kwargs):
        received.update(kwargs)
        return query

    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", dispatch)
    marker = object()
    setattr(attention.processor, attribute, marker)
    attention(torch.zeros(1, 3, 8))
    assert received[argument] is marker


def test_the_active_backend_follows_diffusers_own_switch():
    assert compat.active_attention_backend() is AttentionBackendName.NATIVE
    with attention_backend("_native_math"):
        assert compat.active_attention_backend().value == "_native_math"


def test_diffusers_keeps_its_hooks_in_one_attribute():
    layer = nn.Linear(1, 1)
    registry = HookRegistry.check_if_exists_or_initialize(layer)
    assert vars(layer)[compat.DIFFUSERS_HOOK_REGISTRY] is registry


def test_a_pipeline_remembers_the_guidance_of_its_latest_call():
    wan = MINIATURES["wan"]
    pipe = wan.build()
    assert compat.last_guidance_scale(pipe) == 1.0
    wan.run(pipe, num_inference_steps=1, guidance_scale=3.25)
    assert compat.last_guidance_scale(pipe) == 3.25


def test_accelerate_adds_only_its_hook_and_two_forwards_to_a_module():
    hooks = pytest.importorskip("accelerate.hooks")
    layer = nn.Linear(1, 1)
    names_before = set(vars(layer))
    original_forward = layer.forward
    hook = hooks.ModelHook()
    hooks.add_hook_to_module(layer, hook)
    added = {name: value for name, value in vars(layer).items() if name not in names_before}
    assert added == {
        compat.ACCELERATE_HOOK: hook,
        compat.FORWARD_UNDER_ACCELERATE: original_forward,
        "forward": layer.forward,
    }


def test_one_attribute_chooses_a_peft_layers_adapters(lora_layer):
    x = torch.ones(1, 4)
    lora_layer.set_adapter("first")
    expected = lora_layer(x)
    active_adapters = vars(lora_layer)[compat.ACTIVE_ADAPTERS]
    lora_layer.set_adapter("second")
    assert not torch.equal(lora_layer(x), expected)
    vars(lora_layer)[compat.ACTIVE_ADAPTERS] = active_adapters
    assert torch.equal(lora_layer(x), expected)


def test_one_flag_switches_a_peft_layers_adapters_off(lora_layer):
    x = torch.ones(1, 4)
    assert not torch.equal(lora_layer(x), lora_layer.base_layer(x))
    vars(lora_layer)[compat.ADAPTERS_DISABLED] = True
    assert torch.equal(lora_layer(x), lora_layer.base_layer(x))


def test_transformers_flags_a_model_that_it_has_hooked_for_hidden_states():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaModel(config)
    assert compat.records_outputs(model)
    assert not compat.records_outputs(nn.Linear(1, 1))
    model(torch.zeros(1, 2, dtype=torch.long), output_hidden_states=True)
    assert vars(model)[compat.OUTPUT_HOOKS_INSTALLED] is True
