"""Opening TCP connections between every two CPU ranks of a group.

The ranks connect as gloo's do, at the address that gloo uses. A listener lives only until its peers
have connected, and takes only those who know a secret that has travelled through the group.
"""

import contextlib
import os
import secrets
import select
import socket
from collections.abc import Iterable, Iterator

import torch.distributed as dist

from tp_layers.kernels.comm.peers import Peers
from tp_layers.kernels.errors import BackendUnavailableError

_OP = "connecting the ranks"
_SECONDS = 5.0

Connections = dict[int, socket.socket]  # by peer


def connect(peers: Peers, count: int) -> list[Connections]:
    """`count` to each peer. Raises BackendUnavailableError on all ranks if any cannot be made."""
    lanes: list[Connections] = [{} for _ in range(count)]
    secret = secrets.token_hex(16)

    def greetings(secret: str, callers: Iterable[int]) -> dict[bytes, tuple[int, int]]:
        pairs = ((caller, lane) for caller in callers for lane in range(count))
        return {f"{secret}{caller:8}{lane:2}".encode(): (caller, lane) for caller, lane in pairs}

    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        with _together(peers):
            family, address = _own_address(peers)
            server = socket.create_server((address, 0), family=family, backlog=count * peers.size)
            always.enter_context(server).settimeout(_SECONDS)
        invitations = peers.exchange(_OP, [server.getsockname()[:2], secret])
        with _together(peers):  # each rank calls the lower ones
            for peer, (place, their_secret) in enumerate(invitations[: peers.rank]):
                for greeting, (_, lane) in greetings(their_secret, [peers.rank]).items():
                    connection = socket.create_connection(tuple(place), _SECONDS)
                    lanes[lane][peer] = on_failure.enter_context(connection)
                    connection.sendall(greeting)
        with _together(peers):  # and then answers the higher ones
            expected = greetings(secret, range(peers.rank + 1, peers.size))
            while expected:
                connection = on_failure.enter_context(server.accept()[0])
                connection.settimeout(_SECONDS)
                greeting = connection.recv(len(next(iter(expected))), socket.MSG_WAITALL)
                if greeting not in expected:
                    raise ConnectionError("a stranger has connected")
                peer, lane = expected.pop(greeting)
                lanes[lane][peer] = connection
        on_failure.pop_all()
    return lanes


@contextlib.contextmanager
def _together(peers: Peers) -> Iterator[None]:
    problem = None
    try:
        yield
    except (OSError, ImportError) as error:
        problem = str(error)
    if objection := peers.first_objection(_OP, problem):
        raise BackendUnavailableError(objection)


def _own_address(peers: Peers) -> tuple[socket.AddressFamily, str]:
    """That of GLOO_SOCKET_IFNAME's first interface, or else of the host's name."""
    transport = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")
    if "gloo" not in dist.get_backend_config(peers.group) or transport != "TCP":
        raise OSError("the group does not run on gloo's plain TCP")
    if not hasattr(select, "poll"):
        raise OSError("this system cannot poll sockets")
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not interface:
        family, *_, place = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)[0]
        return family, str(place[0])
    import psutil  # the kernels on a GPU need nothing but torch

    for entry in psutil.net_if_addrs().get(interface, []):
        if entry.family in (socket.AF_INET, socket.AF_INET6):
            return entry.family, entry.address
    raise OSError(f"the interface {interface} has no address")
