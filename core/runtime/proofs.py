"""What a run knows, and comes to know, of how its model may be split."""

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from ..base.numerics import noise_of
from ..models.spec import ModelSpec
from ..split import strategies
from ..split.strategies import BATCH, NO_SPEC, STRATEGIES, TOGETHER, USUAL, StrategyStore, digest

if TYPE_CHECKING:
    from .host import Host

_KERNEL_SPEEDS = f"(kernel speeds with torch {torch.__version__})"


class Proofs:
    def __init__(self, host: "Host", records: bool) -> None:
        self._host = host
        self._records = records
        self._lost_family: ModelSpec | None = None

    @cached_property
    def _verdicts(self) -> StrategyStore:
        return StrategyStore(self._host.proofs_file())

    @cached_property
    def _model(self) -> str:
        return strategies.of_model(
            self._host.workload.model, self._host.workload.spec or self._lost_family
        )

    @cached_property
    def _run(self) -> str:
        return digest(self._model, self._records, self._host.workload.fingerprint)

    @cached_property
    def noise(self) -> float:
        return noise_of(self._host.workload.model, self._host.workload.dtype)

    def model_has_changed(self) -> None:
        vars(self).pop("_model", None)

    def key(self, *circumstances: Hashable) -> str:
        """Of one call."""
        return digest(self._model, self._records, self._host.workload.spec is None, circumstances)

    def __getitem__(self, key: str | None) -> Mapping[str, str]:
        """For None, what holds for the whole run."""
        return self._verdicts[key or self._run]

    def add(self, key: str | None, found: Mapping[str, str]) -> None:
        self._verdicts.add(key or self._run, found)

    def learn_the_usual(self, counts: Counter[str]) -> bool:
        """The split of most blocks in the first call, which the planner goes by. Returns whether that is news."""
        if USUAL in self[None] or not any(map(counts.get, STRATEGIES)):
            return False
        self.add(None, {USUAL: max(STRATEGIES, key=counts.__getitem__)})
        return True

    def apply(self) -> None:
        """Makes the workload say what has been found of the whole model."""
        load, known = self._host.workload, self[None]
        if NO_SPEC in known and load.spec:
            self._lost_family = load.spec  # the model's key stays as it was
            load.drop_spec(known[NO_SPEC])
        if known.get(BATCH) == TOGETHER:
            load.constraints = load.constraints._replace(
                batch="The samples of its batch depend on each other"
            )

    def kernel_speeds(self) -> Mapping[str, str]:
        """Return the stored timings of attention kernels. They hold for any model."""
        return self._verdicts[_KERNEL_SPEEDS]

    def save_kernel_speeds(self, speeds: Mapping[str, str]) -> None:
        """Store these timings by themselves, since they hold even if the run's proofs do not."""
        store = StrategyStore(self._host.proofs_file())
        store.add(_KERNEL_SPEEDS, speeds)
        store.save()

    def save(self) -> None:
        if "_verdicts" in vars(self):
            self._verdicts.save()
