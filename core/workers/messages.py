"""The messages between the host and a rank.

They hold only built-in types, because a rank reads its pipe before it imports torch. For the same
reason this module imports nothing heavy.

The host first sends a `StartMessage`, and then requests. A request is the tuple
`(wants_reply, is_lent, wire_message, cache_instructions)`; see `Worker.send`.

A rank sends tuples that begin with one of the statuses below.
"""

from collections.abc import Callable
from typing import Any, TypedDict

PACKAGE = __name__.removesuffix(".core.workers.messages")
"""The name under which Blockstride was imported. ComfyUI names it after its folder."""

DONE = "done"
"""A job has returned. Its result as a wire message and the rank's memory usage follow."""
MISMATCH = "misfit"
"""A job has raised a `SpecMismatch`. Its text follows, and whether the spec itself is to blame."""
FAILED = "failed"
"""The rank can't go on. The exception's class name, its text and its traceback follow."""
BEAT = "beat"
"""A heartbeat. Whether the rank makes progress, whether it is in a collective, and where follow."""
LOG = "log"
"""A line for the host's log. Its level and its text follow."""
PROGRESS = "progress"
"""A job says how far it has come. Bytes follow, which only its caller can read."""
ENDED = "ended"
"""The rank's process is gone, and the cause follows. Its owner makes this message, as the last."""

Deliver = Callable[[tuple[Any, ...]], None]
"""Is called with each message from a rank."""
Reply = Callable[..., None]
"""Sends its arguments to the host as one message. Any thread of a rank may call it."""

# Between the host and the agent of a remote device, each message is `(command, launch, content)`.
START_RANK = "start"
FORWARD_REQUEST = "job"
KILL_RANK = "kill"


class StartMessage(TypedDict, total=False):
    """All that a new rank needs to know. One in a process that exists already needs only part."""

    number: int
    """The rank's number in the pool."""
    device: str
    folders: list[str]
    """The pool's private folders for shared memory. A remote rank has none."""
    network: tuple[str, int, str] | None
    """The fields of `rendezvous.Network`, if ranks may be on other machines."""
    store: Any
    """torchrun's store. It is never sent."""
    first_transport: str

    set_up: tuple[str, Any]
    """The name of a module, and the settings with which its `set_up` is called."""
    environment: dict[str, str]
    """Variables to set before that."""
    freeze_seconds: int
    compiler_folders: tuple[str, ...]
    """The names of the folders that hold the compilers' code, for the heartbeat."""
    package: str
    root: str
    """The folder from which to import Blockstride, under the name `package`."""
    path: list[str]
    """The `sys.path` of the process that starts the rank."""
