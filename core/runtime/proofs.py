"""What a run knows, and comes to know, of how its model may be split."""

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property

import torch

from ..base.numerics import rounding_noise_of
from ..models.spec import ModelSpec
from ..split import strategies
from ..split.strategies import BATCH, NO_SPEC, STRATEGIES, TOGETHER, USUAL, StrategyStore, digest
from .host import Host

_KERNEL_SPEEDS = f"(kernel speeds with torch {torch.__version__})"


class Proofs:
    """One run's view of the stored proofs. It reads no file and no model until it is asked.

    `proofs[key]` is what holds for one kind of call, and `proofs[None]` for the whole run.
    """

    def __init__(self, host: Host, uses_specs: bool) -> None:
        self._host = host
        self._uses_specs = uses_specs
        self._dropped_spec: ModelSpec | None = None

    @cached_property
    def _store(self) -> StrategyStore:
        return StrategyStore(self._host.proofs_file())

    @cached_property
    def _model_key(self) -> str:
        workload = self._host.workload
        return strategies.digest_model(workload.model, workload.spec or self._dropped_spec)

    @cached_property
    def _run_key(self) -> str:
        return digest(self._model_key, self._uses_specs, self._host.workload.fingerprint)

    @cached_property
    def noise(self) -> float:
        """The relative error by which rounding alone may change a block's output."""
        return rounding_noise_of(self._host.workload.model, self._host.workload.dtype)

    def model_has_changed(self) -> None:
        """Have the next call's key made from the model as it is then."""
        vars(self).pop("_model_key", None)

    def call_key(self, *circumstances: Hashable) -> str:
        """Return the key for calls of this model under these circumstances."""
        lacks_spec = self._host.workload.spec is None
        return digest(self._model_key, self._uses_specs, lacks_spec, circumstances)

    def __getitem__(self, key: str | None) -> Mapping[str, str]:
        return self._store[key or self._run_key]

    def add(self, key: str | None, proved: Mapping[str, str]) -> None:
        """Remember what has been proved for one kind of call, or with None for the whole run."""
        self._store.add(key or self._run_key, proved)

    def learn_usual_strategy(self, counts: Counter[str]) -> bool:
        """Remember the strategy of most blocks in the first call, which the planner goes by.

        Return whether it was unknown until now.
        """
        if USUAL in self[None] or not any(counts[strategy] for strategy in STRATEGIES):
            return False
        self.add(None, {USUAL: max(STRATEGIES, key=lambda strategy: counts[strategy])})
        return True

    def update_workload(self) -> None:
        """Make the workload say what has been found of the whole model."""
        workload = self._host.workload
        proved = self[None]
        if NO_SPEC in proved and workload.spec:
            self._dropped_spec = workload.spec  # so that the model's key stays as it was
            workload.drop_spec(proved[NO_SPEC])
        if proved.get(BATCH) == TOGETHER:
            workload.constraints = workload.constraints._replace(
                batch="The samples of its batch depend on each other"
            )

    def save(self) -> None:
        """Store the proofs, if the run has looked at any."""
        if "_store" in vars(self):
            self._store.save()

    def kernel_speeds(self) -> Mapping[str, str]:
        """Return the stored timings of attention kernels. They hold for any model."""
        return self._store[_KERNEL_SPEEDS]

    def save_kernel_speeds(self, speeds: Mapping[str, str]) -> None:
        """Store these timings by themselves, since they hold even if the run's proofs do not."""
        store = StrategyStore(self._host.proofs_file())
        store.add(_KERNEL_SPEEDS, speeds)
        store.save()
