"""What a rank keeps for the length of one run."""

from collections.abc import Mapping
from functools import cached_property

from ..comm.mesh import Mesh, ModelGroup
from ..models.spec import ModelSpec
from ..parallel.pipefusion import PipeFusionState
from ..parallel.pipeline import HandoverSchemas
from ..split.state import SplitterState
from ..workers.rank import Rank
from ..workers.state_replica import StateReplica
from .adapter import Adapter
from .runner import MakeRunner, RunnerContext, make_runners


class RankState:
    """One run's state on one rank, which stands in `rank.kept` under the host's key."""

    def __init__(
        self,
        rank: Rank,
        adapter: Adapter,
        spec: ModelSpec | None,
        runner_factories: Mapping[str, MakeRunner],
        kernel_speeds: Mapping[str, str],
    ) -> None:
        model = adapter.model
        self._rank = rank
        self._meshes: dict[ModelGroup, Mesh] = {}
        self.adapter = adapter
        self.context = RunnerContext(adapter, spec, rank.device, kernel_speeds, rank)

        stage_by_path = adapter.share.owners if adapter.share else {}
        self.stage_of_block = {
            model.get_submodule(path): stage for path, stage in stage_by_path.items()
        }
        """The pipeline stage that holds each block's weights."""
        self.depth = len(spec.blocks(model)) if spec else 0
        self.pipeline_forms: HandoverSchemas = {}
        self.band_memories = PipeFusionState()
        """What PipeFusion keeps from one call to the next."""

        self.runners = make_runners(runner_factories, self.context)
        sliced_attributes = adapter.share.slices.sizes if adapter.share else ()
        self.replica = StateReplica(adapter.modules, rank.device, sliced_attributes, adapter.is_own)

    @cached_property
    def splitter_state(self) -> SplitterState:
        """What the splitter keeps between calls. It is made once the host's patches are on."""
        paths = {module: path for path, module in self.context.model.named_modules()}
        return SplitterState(paths, self.context.inspected_blocks)

    def mesh_for(self, model_group: ModelGroup) -> Mesh:
        """Return this rank's view of a model group."""
        if model_group not in self._meshes:
            self._meshes[model_group] = Mesh(model_group, self._rank)
        return self._meshes[model_group]

    def close(self) -> None:
        """Leave the model as it was sent, and free the runners' tensors."""
        self.runners.clear()  # now, whatever still refers to this object
        self.replica.close()
        self.adapter.close()
