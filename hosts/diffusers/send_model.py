"""Gives ranks their own copy of a module, and keeps it like the user's: weights, LoRAs and offloading."""

import copy
import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.parallel.tensor import Cut, Exchanges, is_linear
from ...core.parallel.weight_shares import Share, cut_layer, keep_only, size_of
from ...core.workers.peers import Peers
from ...core.workers.rank import Rank
from ...core.workers.wire import CannotSend
from .ranks import Ranks

_SCALARS = bool, int, float, str, type(None)
_LORA_STATE = "scaling", "_active_adapter", "_disable_adapters"  # these change with no change of a weight
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_OF_THIS_PROCESS = {"_hf_hook", "_old_forward", "_output_capturing_hooks_installed", "_compiled_call_impl"}
_OF_THIS_PROCESS |= {"_diffusers_hook", "_blockstride"}
_LIBRARIES = "transformers.", "accelerate."
_SAMPLES = 61
_keys = itertools.count()


@dataclass
class Kept:
    """A module on a rank."""

    model: nn.Module
    share: Share | None = None
    exchanges: Exchanges | None = None
    by_layer: bool = False
    """Whether its weights come to the device a layer at a time."""


def _accelerates(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return list(getattr(hook, "hooks", [hook] if hook else []))


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    for kind in ("_parameters", "_buffers"):
        yield from ((kind, name, tensor) for name, tensor in vars(module)[kind].items() if tensor is not None)


def check(model: nn.Module) -> None:
    """Raises `CannotSend` for a hook, whose effects would stay on a rank."""
    for module in model.modules():
        hooks = [hook for kind in _HOOKS for hook in vars(module)[kind].values()]
        forward = vars(module).get("_old_forward" if _accelerates(module) else "forward")
        if any(not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks) or (
            forward is not None and getattr(forward, "__self__", None) is not module
        ):
            raise CannotSend(f"its {type(module).__name__} has a hook or another forward, as group offloading adds")


def twin(module: nn.Module, made: dict[int, Any]) -> Any:
    """A module of its own on the same weights, without what we and the libraries have hooked on."""
    if id(module) not in made:
        new = made[id(module)] = copy.copy(module)
        state = vars(new)
        for name in [name for name in state if name in _OF_THIS_PROCESS or callable(getattr(type(new), name, None))]:
            del state[name]
        state.update({name: copy.copy(value) for name, value in state.items() if isinstance(value, dict | set)})
        state.update({name: type(state[name])() for name in state if name.startswith(_HOOKS)})
        for kind, name, tensor in list(_own_tensors(module)):
            if tensor.is_meta:
                tensor = next(hook.weights_map[name] for hook in _accelerates(module) if hook.weights_map is not None)
            if kind == "_parameters" and type(tensor) in (nn.Parameter, Tensor):
                tensor = made.setdefault(id(state[kind][name]), nn.Parameter(tensor.detach(), requires_grad=False))
            state[kind][name] = tensor
        state["_modules"] = {
            name: twin(child, made) if child is not None else None for name, child in module._modules.items()
        }
    return made[id(module)]


def _stamp(model: nn.Module) -> int:
    """Changes when the model does. A fused LoRA leaves no version behind, so a few numbers of each weight count."""
    facts: list[Any] = []
    for module in model.modules():
        for owner in (module, getattr(module, "processor", module)):
            plain = [(name, value) for name, value in vars(owner).items() if isinstance(value, _SCALARS)]
            facts += [type(owner), *(one for one in plain if one[0] not in (*_LORA_STATE, *_OF_THIS_PROCESS))]
        for _, name, tensor in _own_tensors(module):
            facts += [name, tensor.shape, tensor.dtype, 0 if tensor.is_inference() else tensor._version]
            if type(tensor) in (nn.Parameter, Tensor) and tensor.is_cpu and tensor.is_contiguous():
                facts.append(str(tensor.detach().view(-1)[:: tensor.numel() // _SAMPLES + 1].tolist()))
            facts.append(tuple(getattr(module, "merged_adapters", ())))
    return hash(tuple(facts))


def why_not_tensor(blocks: Sequence[nn.Module]) -> str:
    """Empty if they can be sliced faithfully."""
    for module in (module for block in blocks for module in block.modules()):
        if isinstance(getattr(module, "processor", None), nn.Module):
            return f"its {type(module.processor).__name__} has weights of its own"
        if is_linear(module) and hasattr(module, "base_layer"):
            plain = hasattr(module, "lora_A") and not any(getattr(module, "use_dora", {}).values())
            if not plain or any(factor.bias is not None for factor in module.lora_B.values()):  # type: ignore[operator]
                return "an adapter other than a plain LoRA depends on whole layers"
        elif is_linear(module) and not (type(module) is nn.Linear and type(module.weight) is nn.Parameter):
            return f"its {type(module).__name__} layers are quantised"
    return ""


def _cut_with_loras(layer: Any, one: Cut, first: bool) -> None:
    cut_layer(base := getattr(layer, "base_layer", layer), one, first)
    if base is not layer:
        layer.out_features, layer.in_features = base.weight.shape
        for factor in (layer.lora_A if one.axis else layer.lora_B).values():
            cut_layer(factor, one, first)


def _move(own: Sequence[tuple[str, str, Tensor]], device: torch.device, module: nn.Module, *_: Any) -> None:
    """The weights in RAM stay as they are, so the way back is no copy."""
    for kind, name, tensor in own:
        vars(module)[kind][name] = tensor.to(device)


def _adopt(rank: Rank, key: Any, model: nn.Module, share: Share | None, by_layer: bool, dtype: Any) -> None:
    drop(rank, key)
    if share:
        keep_only(model, share, _cut_with_loras)
    if dtype:
        nn.Module.to(model, dtype)
    for module in model.modules() if by_layer else ():
        if own := list(_own_tensors(module)):
            module.register_forward_pre_hook(partial(_move, own, rank.device))
            module.register_forward_hook(partial(_move, own, torch.device("cpu")))
    if hasattr(model, "_can_record_outputs"):  # transformers learns where a class's hidden states are when one is made
        with torch.device("meta"):
            type(model)(model.config)
    rank.kept[key] = Kept(model, share, Exchanges(model, share.slices) if share else None, by_layer)


def _load(rank: Rank, key: Any, loras: dict[str, dict[str, Any]]) -> int:
    """Returns the bytes of its weights."""
    kept = rank.kept[key]
    for path, module in kept.model.named_modules():
        vars(module).update(copy.deepcopy(loras.get(path, {})))
    if not kept.by_layer:
        nn.Module.to(kept.model, rank.device)
    return size_of(kept.model)


def _offload(rank: Rank, key: Any) -> None:
    if (kept := rank.kept.get(key)) and not kept.by_layer and rank.device.type != "cpu":
        nn.Module.to(kept.model, "cpu")
        torch.get_device_module(rank.device).empty_cache()


def drop(rank: Rank, key: Any) -> None:
    if rank.kept.pop(key, None):
        gc.collect()
        if rank.device.type != "cpu":
            torch.get_device_module(rank.device).empty_cache()


def _forget(pool: Any, key: Any) -> None:
    pool.tell([worker for worker in list(pool.workers) if worker.notes.pop(key, 0) != 0], drop, key)


class Resident:
    """While ranks have the model, the user's own waits in RAM, unless `stays`."""

    def __init__(self, model: nn.Module, ranks: Ranks, stays: bool = False) -> None:
        self._model, self.ranks, self._stays, self.key = model, ranks, stays, ("diffusers", next(_keys))
        self.home: torch.device | None = None
        self._workers: Sequence[Any] = ()
        weakref.finalize(self, _forget, ranks.pool, self.key).atexit = False

    def send(self, workers: Sequence[Any], shares: Sequence[Share | None] = (), dtype: Any = None) -> list[int]:
        """Has it ready on these ranks, and returns the bytes that each holds. Raises `CannotSend`."""
        model, pool, poll = self._model, self.ranks.pool, self.ranks.poll
        check(model)
        hooks, device = [hook for one in model.modules() for hook in _accelerates(one)], next(model.parameters()).device
        if not (hooks or self._stays or device.type == "cpu") and (any(shares) or not isinstance(pool, Peers)):
            nn.Module.to(model, "cpu")
            self.home = device
            torch.get_device_module(device).empty_cache()
        for hook in hooks:  # as its own call would
            if earlier := getattr(hook, "prev_module_hook", None):
                earlier.offload()
        stamp, self._workers = (_stamp(model), dtype), workers
        wanted = {worker: (stamp, share) for worker, share in itertools.zip_longest(workers, shares)}
        if stale := [worker for worker in workers if worker.notes.get(self.key) != wanted[worker]]:
            own, by_layer = twin(model, {}), any(weight.is_meta for weight in model.parameters())
            jobs = {id(share): (_adopt, self.key, own, share, by_layer, dtype) for _, share in wanted.values()}
            for worker in stale:  # a cancel from here on leaves the rank's model unknown
                worker.notes[self.key] = None
            pool.call({worker: jobs[id(wanted[worker][1])] for worker in stale}, poll, lend=True)
            for worker in stale:
                worker.notes[self.key] = wanted[worker]
        layers = ((path, vars(one)) for path, one in model.named_modules() if hasattr(one, "base_layer"))
        loras = {path: {name: state[name] for name in _LORA_STATE if name in state} for path, state in layers}
        return list(pool.call(dict.fromkeys(workers, (_load, self.key, loras)), poll))

    def rest(self) -> None:
        """Under model offloading, the ranks' copies leave their cards too."""
        if _accelerates(self._model):
            self.ranks.pool.tell(self._workers, _offload, self.key)

    def come_home(self) -> None:
        _forget(self.ranks.pool, self.key)
        if self.home is not None:
            nn.Module.to(self._model, self.home)
            self.home = None
