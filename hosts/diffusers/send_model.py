"""Gives ranks their own copy of a module, and keeps it like the user's: weights, LoRAs and offloading."""

import copy
import hashlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.base.errors import CannotSend, RankError
from ...core.models.layers import is_linear, size_of
from ...core.parallel.tensor import Cut, Exchanges
from ...core.parallel.weight_shares import Share, cut_layer, keep_only
from ...core.patches import foreign
from ...core.patches.state import SCALARS, Attributes
from ...core.patches.weights import Place, digests, own_tensors, weights_of
from ...core.workers.peers import Peers
from ...core.workers.rank import Rank
from ...core.workers.wire import pack
from .ranks import Ranks

_LORA_STATE = (
    "scaling",
    "_active_adapter",
    "_disable_adapters",
)  # these change with no change of a weight
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
OF_THIS_PROCESS = {
    "_hf_hook",
    "_old_forward",
    "_output_capturing_hooks_installed",
    "_compiled_call_impl",
}
OF_THIS_PROCESS |= {"_diffusers_hook", "_blockstride"}
_keys = itertools.count()


@dataclass
class Kept:
    """A module on a rank."""

    model: nn.Module
    modules: dict[str, nn.Module]
    weights: dict[Hashable, tuple[nn.Module, str, str]]
    """The place of each of the host's, by its mark."""
    share: Share | None = None
    exchanges: Exchanges | None = None
    by_layer: bool = False
    """Whether its weights come to the device a layer at a time."""


def _accelerates(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return list(getattr(hook, "hooks", [hook] if hook else []))


def goes_by_layer(model: nn.Module) -> bool:
    """Under sequential offloading. Otherwise all of its weights must fit on the card."""
    return any(weight.is_meta for weight in model.parameters())


def check(model: nn.Module, mirrored: bool) -> None:
    """Raises `CannotSend` for a hook whose effects would stay on a rank, or that manages this process's memory."""
    if hooks := foreign.on_every_module():
        raise CannotSend(f"{foreign.name_of(hooks[0])} hooks every module of this process")
    if not mirrored and (
        changed := next(filter(foreign.in_class, foreign.classes_of(model.modules())), None)
    ):
        raise CannotSend(f"the program has changed the class {changed.__name__}")
    for module in model.modules():
        under = vars(module).get("_old_forward") if _accelerates(module) else None
        code = [
            one
            for one in foreign.on(module)
            if not mirrored or foreign.home(one).startswith("diffusers.hooks")
        ]
        if code or (under is not None and getattr(under, "__self__", None) is not module):
            raise CannotSend(
                f"its {type(module).__name__} has a hook or another forward, as group offloading adds"
            )


def twin(module: nn.Module, made: dict[int, Any]) -> Any:
    """A module of its own on the same weights, without what we and the libraries have hooked on."""
    if id(module) not in made:
        new = made[id(module)] = copy.copy(module)
        state = vars(new)
        for name in [
            name
            for name in state
            if name in OF_THIS_PROCESS or callable(getattr(type(new), name, None))
        ]:
            del state[name]
        state.update(
            {
                name: copy.copy(value)
                for name, value in state.items()
                if isinstance(value, dict | set)
            }
        )
        state.update({name: type(state[name])() for name in state if name.startswith(_HOOKS)})
        for kind, name, tensor in list(own_tensors(module)):
            tensor = _unoffloaded(module, name, tensor)
            if kind == "_parameters" and type(tensor) in (nn.Parameter, Tensor):
                tensor = made.setdefault(
                    id(state[kind][name]), nn.Parameter(tensor.detach(), requires_grad=False)
                )
            state[kind][name] = tensor
        state["_modules"] = {
            name: twin(child, made) if child is not None else None
            for name, child in module._modules.items()
        }
    return made[id(module)]


def _stamp(model: nn.Module, mirrored: bool) -> Hashable:
    """Return something that changes when the model does, but for the numbers in its weights.

    If it is `mirrored`, the run itself sends all attributes that are no plain numbers or texts.
    """
    facts: list[Any] = []
    known = {id(module): (str, path) for path, module in model.named_modules()}
    for path, module in model.named_modules():
        attributes = Attributes(module, _is_left_out).read()
        if mirrored:
            attributes = {
                name: repr(value)
                for name, value in attributes.items()
                if isinstance(value, SCALARS)
            }
        weights = [name for _, name, _ in own_tensors(module)]
        facts.append(
            (
                path,
                id(type(module)),
                type(getattr(module, "processor", None)).__name__,
                weights,
                attributes,
            )
        )
    parcel = pack(facts, known=known)
    return hashlib.sha256(parcel.data).digest(), tuple(digests(parcel.tensors))


def _is_left_out(attribute: str) -> bool:
    return attribute in OF_THIS_PROCESS or attribute in _LORA_STATE


def _marks(model: nn.Module) -> dict[Hashable, Place]:
    """Return the place of each weight, under a mark that changes with any of its bytes."""
    weights = weights_of(model)
    marks = zip(weights, digests(map(partial(_in_memory, model), weights)), strict=True)
    return {(place, digest): place for place, digest in marks}


def _in_memory(model: nn.Module, place: Place) -> Tensor:
    path, kind, name = place
    return _unoffloaded(module := model.get_submodule(path), name, vars(module)[kind][name])


def _unoffloaded(module: nn.Module, name: str, weight: Tensor) -> Tensor:
    """Under sequential offloading, accelerate's hook holds a module's weights."""
    if not weight.is_meta:
        return weight
    found: Tensor = next(
        hook.weights_map[name] for hook in _accelerates(module) if hook.weights_map is not None
    )
    return found


def why_not_tensor(blocks: Sequence[nn.Module]) -> str:
    """Empty if they can be sliced faithfully."""
    for module in (module for block in blocks for module in block.modules()):
        if isinstance(getattr(module, "processor", None), nn.Module):
            return f"its {type(module.processor).__name__} has weights of its own"
        if is_linear(module) and hasattr(module, "base_layer"):
            plain = hasattr(module, "lora_A") and not any(getattr(module, "use_dora", {}).values())
            if not plain or any(factor.bias is not None for factor in module.lora_B.values()):  # type: ignore[operator]
                return "an adapter other than a plain LoRA depends on whole layers"
        elif is_linear(module) and not (
            type(module) is nn.Linear and type(module.weight) is nn.Parameter
        ):
            return f"its {type(module).__name__} layers are quantised"
    return ""


def _cut_with_loras(layer: Any, one: Cut, first: bool) -> None:
    cut_layer(base := getattr(layer, "base_layer", layer), one, first)
    if base is not layer:
        layer.out_features, layer.in_features = base.weight.shape
        for factor in (layer.lora_A if one.axis else layer.lora_B).values():
            cut_layer(factor, one, first)


def _move(
    own: Sequence[tuple[str, str, Tensor]], device: torch.device, module: nn.Module, *_: Any
) -> None:
    """The weights in RAM stay as they are, so the way back is no copy."""
    for kind, name, tensor in own:
        vars(module)[kind][name] = tensor.to(device)


@contextmanager
def fetched_once(module: nn.Module) -> Iterator[None]:
    """Under sequential offloading, by accelerate's hooks in the user's process and by ours on a rank."""
    with ExitStack() as stack:
        for layer in module.modules():
            own = vars(layer)
            if (hook := own.get("_hf_hook")) and getattr(hook, "offload", False):
                hook.pre_forward(layer)
                stack.callback(hook.post_forward, layer, None)
                stack.callback(own.update, forward=own["forward"])
                own["forward"] = own["_old_forward"]
            for name in _HOOKS:
                for move in [
                    one for one in own[name].values() if getattr(one, "func", None) is _move
                ]:
                    move(layer) if "pre" in name else stack.callback(move, layer)
                    stack.callback(own.update, {name: own[name]})
                    own[name] = type(own[name])(
                        (key, one) for key, one in own[name].items() if one is not move
                    )
        yield


def _weight(rank: Rank, key: Any, mark: Hashable) -> Any:
    module, kind, name = rank.kept[key].weights[mark]
    return vars(module)[kind].get(name, vars(module).get(name))


def _adopt(
    rank: Rank,
    key: Any,
    model: nn.Module,
    weights: Any,
    share: Share | None,
    by_layer: bool,
    dtype: Any,
) -> None:
    drop(rank, key)
    modules = dict(model.named_modules())
    if share:
        keep_only(model, share, _cut_with_loras)
    if dtype:
        nn.Module.to(model, dtype)
    for module in model.modules() if by_layer else ():
        if own := list(own_tensors(module)):
            module.register_forward_pre_hook(partial(_move, own, rank.device))
            module.register_forward_hook(partial(_move, own, torch.device("cpu")))
    if hasattr(
        model, "_can_record_outputs"
    ):  # transformers learns where a class's hidden states are when one is made
        with torch.device("meta"):
            type(model)(model.config)
    rank.kept[key] = Kept(
        model, modules, weights, share, Exchanges(model, share.slices) if share else None, by_layer
    )


def _load(rank: Rank, key: Any, loras: dict[str, dict[str, Any]]) -> int:
    """Returns the bytes of its weights."""
    kept = rank.kept[key]
    for path, module in kept.model.named_modules():
        vars(module).update(copy.deepcopy(loras.get(path, {})))
    if not kept.by_layer:
        nn.Module.to(kept.model, rank.device)
    return size_of(kept.model)


def _empty_cache(device: torch.device) -> None:
    """No other process can use what torch's allocator keeps."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _offload(rank: Rank, key: Any) -> None:
    if (kept := rank.kept.get(key)) and not kept.by_layer and rank.device.type != "cpu":
        nn.Module.to(kept.model, "cpu")
        _empty_cache(rank.device)


def drop(rank: Rank, key: Any) -> None:
    if key in rank.kept:
        rank.free(key)
        _empty_cache(rank.device)


def _forget(pool: Any, key: Any) -> None:
    pool.tell([worker for worker in list(pool.workers) if worker.notes.pop(key, 0) != 0], drop, key)


class Resident:
    """While ranks have the model, the user's own waits in RAM, unless `stays`."""

    def __init__(self, model: nn.Module, ranks: Ranks, stays: bool = False) -> None:
        self.model, self.ranks, self._stays, self.key = (
            model,
            ranks,
            stays,
            ("diffusers", next(_keys)),
        )
        self.home: torch.device | None = None
        self._workers: Sequence[Any] = ()
        weakref.finalize(self, _forget, ranks.pool, self.key).atexit = False

    def send(
        self,
        workers: Sequence[Any],
        shares: Sequence[Share | None] = (),
        dtype: Any = None,
        mirrored: bool = False,
    ) -> list[int]:
        """Has it ready on these ranks, which get only the weights that they lack. Returns the bytes that each holds.

        Raises `CannotSend`, also for a hook unless the caller keeps it `mirrored`.
        """
        model, pool, poll = self.model, self.ranks.pool, self.ranks.poll
        check(model, mirrored)
        hooks, device = (
            [hook for one in model.modules() for hook in _accelerates(one)],
            next(model.parameters()).device,
        )
        if not (hooks or self._stays or device.type == "cpu") and (
            any(shares) or not isinstance(pool, Peers)
        ):
            nn.Module.to(model, "cpu")
            self.home = device
            _empty_cache(device)
        for hook in hooks:  # as its own call would
            if earlier := getattr(hook, "prev_module_hook", None):
                earlier.offload()
                _empty_cache(torch.device(hook.execution_device))
        places = _marks(model)
        stamp = _stamp(model, mirrored)
        self._workers = workers
        wanted = {
            worker: (stamp, set(places), share, dtype)
            for worker, share in itertools.zip_longest(workers, shares)
        }
        if stale := [worker for worker in workers if worker.notes.get(self.key) != wanted[worker]]:
            own, by_layer = twin(model, {}), goes_by_layer(model)
            weights = {
                mark: (own.get_submodule(path), *rest) for mark, (path, *rest) in places.items()
            }
            held: list[Any] = [worker.notes.get(self.key) or (0, set()) for worker in stale]
            kept = set(places).intersection(
                *(
                    old[1] if old[2:] == wanted[w][2:] else ()
                    for w, old in zip(stale, held, strict=True)
                )
            )
            known = {
                id(vars(module)[kind][name]): (_weight, self.key, mark)
                for mark, (module, kind, name) in weights.items()
                if mark in kept
            }
            jobs = {
                id(one[2]): (_adopt, self.key, own, weights, one[2], by_layer, dtype)
                for one in wanted.values()
            }
            for worker in stale:  # a cancel from here on leaves the rank's model unknown
                worker.notes[self.key] = None
            pool.call(
                {worker: jobs[id(wanted[worker][2])] for worker in stale},
                poll,
                lend=True,
                known=known,
            )
            for worker in stale:
                worker.notes[self.key] = wanted[worker]
        layers = (
            (path, vars(one)) for path, one in model.named_modules() if hasattr(one, "base_layer")
        )
        loras = {
            path: {name: state[name] for name in _LORA_STATE if name in state}
            for path, state in layers
        }
        return list(pool.call(dict.fromkeys(workers, (_load, self.key, loras)), poll))

    def rest(self) -> None:
        """Under model offloading, the ranks' copies leave their cards too."""
        if _accelerates(self.model):
            self._free(_offload)

    def come_home(self) -> None:
        if self.home is not None:
            self._free(drop)
        _forget(self.ranks.pool, self.key)
        if self.home is not None:
            nn.Module.to(self.model, self.home)
            self.home = None

    def _free(self, job: Callable[[Rank, Any], None]) -> None:
        """It waits, since this process is about to fill the same card."""
        pool = self.ranks.pool
        if isinstance(pool, Peers):
            pool.tell(self._workers, job, self.key)
        elif workers := [worker for worker in self._workers if worker in pool.workers]:
            with suppress(RankError):  # the pool has then closed, which frees the memory too
                pool.call(dict.fromkeys(workers, (job, self.key)), lambda: None)
