"""The mesh of a process that works alone, so that a host's code need not tell the cases apart."""

from ..comm.group import Group
from ..comm.layout import Layout
from ..comm.mesh import Members, Mesh, ModelGroup


class NullRank:
    """Takes a rank's place where there are none. Its device is only a name."""

    member = (0, "cpu")

    def group(self, members: Members) -> Group:
        raise RuntimeError("A process that works alone has nobody to exchange tensors with.")


NULL_RANK = NullRank()
NULL_MODEL_GROUP = ModelGroup(Layout(("cpu",)), (NULL_RANK.member,))
NULL_MESH = Mesh(NULL_MODEL_GROUP, NULL_RANK)
"""Along every axis its size is 1, and its index 0."""
