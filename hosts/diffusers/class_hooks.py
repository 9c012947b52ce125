"""Hooks one object's methods through a temporary subclass.

Unlike a hook in the object's own attributes, this is not dragged along by a copy of them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from .clock import Scheduler


@contextmanager
def subclassed(instance: object, **members: Any) -> Iterator[None]:
    """Give an object, for the length of the context, a subclass of the same name with `members`."""
    original_class = type(instance)
    namespace = members | {"__module__": original_class.__module__}
    subclass = type(original_class.__name__, (original_class,), namespace)
    object.__setattr__(instance, "__class__", subclass)
    try:
        yield
    finally:
        object.__setattr__(instance, "__class__", original_class)


def around_steps(scheduler: Scheduler, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turn `scheduler.step(...)` into `wrapper(original, ...)` for the length of the context."""
    original_step = type(scheduler).step

    @wraps(original_step)  # pipelines read its signature
    def step(self: Scheduler, *args: Any, **kwargs: Any) -> Any:
        bound_step = original_step.__get__(self)
        if self is not scheduler:  # a copy of the scheduler has the subclass too
            return bound_step(*args, **kwargs)
        return wrapper(bound_step, *args, **kwargs)

    return subclassed(scheduler, step=step)
