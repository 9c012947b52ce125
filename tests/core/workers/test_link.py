import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blockstride.core.workers import agent, settings
from blockstride.core.workers.link import Link, Refused
from blockstride.core.workers.remote_ranks import RemoteRankServer

SECRET, VERSIONS = b"a secret that is long enough", {"ComfyUI": "1"}


class Touches:
    """Shows whether it was unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def remote_server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = settings.Address(*probe.getsockname())
    return RemoteRankServer(address, SECRET, VERSIONS)


def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def test_a_large_message_crosses_and_a_frame_from_anyone_else_is_not_read(tmp_path):
    (near, far), large = connected(), bytearray(range(256)) * 12345
    with ThreadPoolExecutor(1) as thread:
        listening = thread.submit(Link, far, SECRET, True)
        caller, listener = Link(near, SECRET, False), listening.result()
    caller.send("job", large)
    assert listener.receive() == ("job", large)
    data = pickle.dumps(Touches(tmp_path / "read"))
    near.sendall(len(data).to_bytes(4, "big") + bytes(32) + data)
    with pytest.raises(ConnectionError, match="changed on its way"):
        listener.receive()
    assert not (tmp_path / "read").exists()


@pytest.mark.parametrize("greets", [False, True])
def test_the_lobby_unpickles_nothing_from_a_caller_without_the_secret(
    remote_server, tmp_path, greets
):
    with socket.create_connection(
        (remote_server.address.host, remote_server.address.port), 20
    ) as stranger:
        greeting = stranger.recv(46, socket.MSG_WAITALL)
        stranger.sendall(greeting * greets + pickle.dumps(Touches(tmp_path / "read")))
        with pytest.raises(ConnectionError):
            while stranger.sendall(b"more") is None:
                time.sleep(0.02)
    assert (remote_server.joined_devices, list(tmp_path.iterdir())) == ([], [])


def test_a_worker_unpickles_nothing_from_a_host_without_the_secret(tmp_path):
    near, far = connected()

    def pretend():
        far.sendall(far.recv(46, socket.MSG_WAITALL))
        far.sendall(
            far.recv(32, socket.MSG_WAITALL) + pickle.dumps(Touches(tmp_path / "read"))
        )  # its own proof

    threading.Thread(target=pretend).start()
    with pytest.raises(Refused, match="not the same"):
        Link(near, SECRET, False)
    assert not list(tmp_path.iterdir())


def test_a_worker_does_not_offer_a_gpu_that_its_machine_lacks():
    agent.check_device("box/cpu")
    with pytest.raises(ValueError, match="box/cuda:99 can't be offered, since torch sees"):
        agent.check_device("box/cuda:99")


@pytest.mark.parametrize(
    ("secret", "versions", "why"),
    [
        (SECRET[::-1], VERSIONS, "SECRET is not the same"),
        (SECRET, {"ComfyUI": "2"}, "its ComfyUI is 2, and the host's is 1"),
    ],
)
def test_a_worker_with_another_secret_or_version_is_told_so(remote_server, secret, versions, why):
    with pytest.raises(Refused, match=why):
        agent.offer_device(remote_server.address, secret, "box/cpu", versions, {})
    assert not remote_server.joined_devices


def test_settings_read_the_same_as_people_type_them(monkeypatch):
    assert settings.listen() is None
    for name, text in (
        ("LISTEN", '\ufeff "10.0.0.1 : 29600"\r\n'),
        ("SECRET", f" {SECRET.decode()}\r\n"),
    ):
        monkeypatch.setenv(f"BLOCKSTRIDE_{name}", text)
    assert (str(settings.listen()), settings.secret()) == ("10.0.0.1:29600", SECRET)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("listen", "0.0.0.0:1"),
        ("listen", "10.0.0.1"),
        ("listen", "a:1"),
        ("secret", "short"),
        ("freeze_seconds", "0"),
        ("max_ranks", "many"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"BLOCKSTRIDE_{name.upper()}", text)
    with pytest.raises(ValueError, match=f"^BLOCKSTRIDE_{name.upper()} "):
        getattr(settings, name)()
