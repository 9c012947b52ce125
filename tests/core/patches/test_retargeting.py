import weakref
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from torch import nn

from blockstride.core.patches.retargeting import CannotRetarget, Retargeter

OLD, NEW = nn.Identity(), nn.Identity()


class Pair(NamedTuple):
    first: object
    second: object


class Holder:
    __slots__ = ("held", "state")

    def get(self):
        return self.held


def retarget(value):
    return Retargeter(lambda item: NEW if item is OLD else None).retarget(value)


def test_only_the_way_to_the_model_is_copied_and_what_was_shared_stays_so():
    holder = Holder()
    holder.held, holder.state = OLD, []
    cycle = [holder]
    cycle.append(Pair(cycle, {"state": holder.state}))

    def closure(default=OLD, *, keyword=OLD):
        return cycle[0].held, default, keyword

    method, function, bound, copied = retarget([holder.get, closure, partial(id, OLD), cycle])
    assert (method(), bound()) == (NEW, id(NEW)) and function() == (NEW, NEW, NEW)
    assert method.__self__ is copied[0] and copied[1].first is copied
    assert copied[0].state is holder.state and copied[1].second is cycle[1].second
    assert holder.held is OLD and closure() == (OLD, OLD, OLD)


def test_closures_go_on_sharing_their_variables():
    def make(model):
        def get():
            return model

        def put(value):
            nonlocal model
            model = value

        return get, put

    get, put = retarget(make(OLD))
    assert get() is NEW
    put(1)
    assert get() == 1


def test_a_namespace_is_copied_too():
    assert retarget(SimpleNamespace(model=OLD)).model is NEW


@pytest.mark.parametrize(
    "holder",
    [lambda: OLD, weakref.ref(OLD), {OLD: 1}, type("Local", (), {"model": OLD})()],
    ids=["global", "weak", "key", "class"],
)
def test_what_a_copy_cannot_change_is_refused(holder):
    with pytest.raises(CannotRetarget):
        retarget([holder])
