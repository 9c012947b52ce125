"""Stops a node in a worker before it changes anything outside, and notes the files it reads."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import folder_paths
from comfy import model_management

from ....core.base.torch_private import COMPILER_FOLDERS
from ....core.models.block_hooks import wrapped
from ....core.patches.foreign import PACKAGE
from .packs import Pack, PackFiles

WRITES = "writes files"
CALLS_OUT = "calls another program or the network"
READS_OUTPUTS = "reads the output folder"

_WRITING_EVENTS = {
    *("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"),
    *("shutil.copyfile", "shutil.move", "shutil.rmtree", "sqlite3.connect"),
}
_LISTING_EVENTS = {"os.listdir", "os.scandir"}
_CALLING_EVENTS = {
    *("socket.connect", "socket.sendto", "socket.getaddrinfo", "subprocess.Popen"),
    *("os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.startfile", "os.kill"),
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_NATIVE_WRITERS = (("torch", "save"), ("safetensors.torch", "serialize_file"), ("cv2", "imwrite"))
"""Libraries that write in their own code, unseen by Python's audit hooks."""
_NATIVE_READERS = (("cv2", "imread"), ("cv2", "VideoCapture"), ("os", "stat"))
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_SCHEMA_FUNCTIONS = {"INPUT_TYPES", "define_schema"}
_COMPILER_PATHS = tuple(f"{os.sep}{folder}{os.sep}" for folder in COMPILER_FOLDERS)
_stock_stat = os.stat

Stamp = tuple[int, int, int] | None


class FileRead(NamedTuple):
    """A file or a folder that a node has looked at."""

    node_id: str
    path: str
    stamp: Stamp

    def is_unchanged(self) -> bool:
        return _stamp_of(self.path) == self.stamp


class Violation(NamedTuple):
    node_id: str
    reason: str


class SideEffectGuard:
    """Watches a process by Python's audit hooks. Those can't be removed, so make only one.

    Other packs' code is watched everywhere, also where it runs inside a stock sampler. ComfyUI's
    own is watched only in the folders of inputs, outputs and temporary files.
    """

    def __init__(self, current_node: Callable[[], str]) -> None:
        self._current_node = current_node
        self._is_active = False
        self._pack_files = PackFiles([])
        self._other_threads: set[int | None] = set()
        self._reads: dict[str, FileRead] = {}
        self.violation: Violation | None = None
        """The first thing that was stopped. The node may have swallowed the error."""
        sys.addaudithook(self._audit)

    @property
    def reads(self) -> list[FileRead]:
        return list(self._reads.values())

    @contextmanager
    def watching(self, packs: Iterable[Pack]) -> Iterator[None]:
        """Watch this thread, and those that start meanwhile."""
        self._pack_files = PackFiles(packs)
        self._other_threads = {thread.ident for thread in threading.enumerate()}
        self._other_threads.remove(threading.get_ident())
        self._reads = {}
        self.violation = None
        with ExitStack() as stack:
            for functions, hook in ((_NATIVE_WRITERS, self._write), (_NATIVE_READERS, self._read)):
                for module_name, name in functions:
                    module = sys.modules.get(module_name)
                    if hasattr(module, name) and not isinstance(getattr(module, name), type):
                        stack.enter_context(wrapped(module, partial(_announce, hook), name))
            self._is_active = True
            stack.callback(setattr, self, "_is_active", False)
            yield

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_active:
            return
        if event == "open":
            path, _, flags = arguments
            if flags & _WRITE_FLAGS:
                self._write(path)
            else:
                self._read(path)
        elif event in _LISTING_EVENTS:
            self._read(arguments[0])
        elif event in _WRITING_EVENTS:
            makes_nothing = event == "os.mkdir" and _stamp_of(arguments[0])
            if not makes_nothing:
                self._write(arguments[0])
        elif event in _CALLING_EVENTS and self._actor() == _PACK:
            self._stop(CALLS_OUT)

    def _write(self, target: object) -> None:
        path = _path_of(target)
        if isinstance(target, int) or path.startswith(_SYSTEM_FOLDERS) or target == os.devnull:
            return
        actor = self._actor()
        if actor == _PACK or (actor == _COMFYUI and path.startswith(_users_folders())):
            self._stop(WRITES)

    def _read(self, target: object) -> None:
        path = _path_of(target)
        if not path or path in self._reads or path.startswith(_SYSTEM_FOLDERS):
            return
        actor = self._actor()
        is_output = path.startswith(os.path.join(folder_paths.get_output_directory(), ""))
        if actor == _PACK and is_output and not path.startswith(_model_folders()):
            self._stop(READS_OUTPUTS)
        if actor == _PACK or (actor == _COMFYUI and path.startswith(_users_folders())):
            self._reads[path] = FileRead(self._current_node(), path, _stamp_of(path))

    def _stop(self, reason: str) -> None:
        self.violation = self.violation or Violation(self._current_node(), reason)
        model_management.interrupt_current_processing()
        raise PermissionError(f"This node {reason}, which it may do only in ComfyUI's process.")

    def _actor(self) -> str:
        """Return on whose behalf the caller acts. Imports, compilers and we keep our own files."""
        if threading.get_ident() in self._other_threads:
            return _NOBODY
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals is globals():
            frame = frame.f_back
        actor = _COMFYUI
        while frame:
            file = frame.f_code.co_filename
            if frame.f_code.co_name in _SCHEMA_FUNCTIONS:  # it lists files for a menu
                return _NOBODY
            if actor == _COMFYUI:
                module = frame.f_globals.get("__name__", "")
                if module.startswith(_EXEMPT_MODULES) or any(p in file for p in _COMPILER_PATHS):
                    return _NOBODY
                if not module.startswith(f"{PACKAGE}.") and self._pack_files.pack_of(file):
                    actor = _PACK
            frame = frame.f_back
        return actor


_PACK = "another pack"
_COMFYUI = "ComfyUI"
_NOBODY = "nobody"
_EXEMPT_MODULES = (
    "importlib",
    "linecache",
    f"{PACKAGE}.core.base.",
    f"{PACKAGE}.core.comm.",
    f"{PACKAGE}.core.workers.dispatcher",
    f"{PACKAGE}.core.workers.process",
    f"{PACKAGE}.core.workers.pool",
)


def _announce(hook: Callable[[object], None], call: Any, *args: Any, **kwargs: Any) -> Any:
    """Tell the hook of the path among a call's first arguments, and then make the call."""
    for argument in (*args[:2], *kwargs.values()):
        if isinstance(argument, str | os.PathLike):
            hook(argument)
            break
    return call(*args, **kwargs)


def _path_of(target: object) -> str:
    """Return an absolute path that ends in a separator, or "" if the target is no path."""
    if not isinstance(target, str | bytes | os.PathLike):
        return ""
    return os.path.join(os.path.abspath(os.fsdecode(target)), "")


def _stamp_of(path: Any) -> Stamp:
    with suppress(OSError, ValueError):
        stat = _stock_stat(os.path.normpath(path))
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
    return None


def _users_folders() -> tuple[str, ...]:
    kinds = ("input", "output", "temp")
    return tuple(_path_of(folder_paths.get_directory_by_type(kind)) for kind in kinds)


def _model_folders() -> tuple[str, ...]:
    """Return where ComfyUI looks for models, which is also in folders among the outputs."""
    entries = folder_paths.folder_names_and_paths.values()
    return tuple(_path_of(folder) for folders, _ in entries for folder in folders)
