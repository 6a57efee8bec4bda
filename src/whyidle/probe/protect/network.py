"""Lets Python's HTTP clients out of a trial, for requests that are seen to be reads.

The trial's supervisor refuses every connection to the outside, unless its socket is marked here.
"""

import _socket
import contextlib
import fcntl
import functools
import os
import re
import struct
import sys
from typing import Any, Callable, Dict, List, Sequence, Set

from ..core.imports import after_import
from ..core.patches import lasting
from . import incidents
from .hosts import Endpoint, hosts_allowed_at, parse_endpoint

# File flags, which do nothing to a socket and which the supervisor can read.
ASKS_ONLY, SENDS_ONLY_READS = os.O_APPEND, os.O_NOATIME
CONNECT_CALL = {"x86_64": 42, "aarch64": 203}
# In each of the three arguments that `connect` does not use, this lets it past the supervisor.
OWN_WORKER = 0x57484944

HEAD_BYTES = 16384
READS = ("GET", "HEAD", "OPTIONS", "CONNECT")  # What goes through a proxy's tunnel is checked too.
_REQUEST = re.compile(rb"([A-Z-]+) (/|\*|https?://|\S+ HTTP/1)")
_HOST = re.compile(rb"\r\nhost: *(\S+)", re.IGNORECASE)
_TLS_HANDSHAKE = b"\x16\x03"
# These write through the methods that are guarded here. Others may hand a socket to compiled code.
_HTTP_CLIENT = re.compile(r"http|urllib|asyncio|trio|tornado")
CALLERS_EXAMINED = 4


class _Connection:
    def __init__(self, peer: Endpoint) -> None:
        self.peer = peer
        self.has_begun = False  # So that what is no request is a part of one, or of TLS.


class Requests:
    def __init__(self, scratch: str, allowed: Sequence[Endpoint], is_supervised: bool) -> None:
        self._scratch = scratch
        self._allowed = allowed
        self._is_supervised = is_supervised
        self._checked: Dict[int, _Connection] = {}  # By the socket's inode.
        self._refused: Set[str] = set()

    def install(self) -> None:
        after_import("socket", self._guard_sockets)
        after_import("ssl", self._guard_tls)
        after_import("OpenSSL.SSL", lambda ssl: self._guard(ssl.Connection, "send", "sendall"))

    def _guard_sockets(self, socket: Any) -> None:
        kind, connect, send_parts = socket.socket, socket.socket.connect, socket.socket.sendmsg

        def sendmsg(connection: Any, buffers: Any, *args: Any) -> Any:
            parts = list(buffers)
            self._check(connection, parts[0] if parts else b"")
            if len(args) > 2 and args[2] is not None:  # The supervisor sees only sendto's address.
                return connection.sendto(b"".join(parts), *args[1:])
            return send_parts(connection, parts, *args)

        self._guard(kind, "send", "sendall")
        lasting.replace(kind, "sendmsg", sendmsg)
        lasting.replace(
            kind, "connect", lambda each, address: self._connect(connect, each, address)
        )

    def _guard_tls(self, ssl: Any) -> None:
        self._guard(ssl.SSLSocket, "send", "write")
        write, offer = ssl.SSLObject.write, ssl.SSLContext.set_alpn_protocols

        def offer_plain_http(context: Any, names: Any) -> Any:
            # HTTP/2 compresses its requests, so servers are not offered it beside HTTP/1.1.
            return offer(context, ["http/1.1"] if "http/1.1" in names else names)

        def write_checked(stream: Any, data: Any) -> Any:
            """Asynchronous clients encrypt here, out of sight of the socket."""
            if self._checked and not stream.server_side:
                new = _Connection(Endpoint(stream.server_hostname, None))
                new.has_begun = any(each.host == new.peer.host for each in self._allowed)
                self._judge(vars(stream).setdefault("_whyidle", new), data)
            return write(stream, data)

        lasting.replace(ssl.SSLObject, "write", write_checked)
        lasting.replace(ssl.SSLContext, "set_alpn_protocols", offer_plain_http)

    def _guard(self, kind: Any, *names: str) -> None:
        def guarded(send: Any) -> Any:
            def checked(connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
                self._check(connection, data)
                return send(connection, data, *args, **kwargs)

            return checked

        for name in names:
            lasting.replace(kind, name, guarded(getattr(kind, name)))

    def _connect(self, connect: Callable[..., None], connection: Any, address: Any) -> None:
        callers: List[str] = []
        frame = sys._getframe(2)
        while frame is not None and len(callers) < CALLERS_EXAMINED:
            callers.append(str(frame.f_globals.get("__name__")))
            frame = frame.f_back  # type: ignore[assignment]
        if "multiprocessing.resource_sharer" in callers and _connect_to_worker(connection, address):
            return None
        is_stream = (
            connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_TYPE) == _socket.SOCK_STREAM
        )
        if not (is_stream and any(map(_HTTP_CLIENT.search, callers))):
            return connect(connection, address)
        if self._is_supervised:  # The trial's own servers and allowed hosts need no check.
            with contextlib.suppress(PermissionError):
                return _with_flag(ASKS_ONLY, connect, connection, address)
        is_unix = connection.family == _socket.AF_UNIX
        peer = Endpoint(os.fsdecode(address), None) if is_unix else Endpoint(*address[:2])
        self._checked[os.fstat(connection.fileno()).st_ino] = _Connection(peer)
        return _with_flag(SENDS_ONLY_READS, connect, connection, address)

    def _check(self, connection: Any, data: Any) -> None:
        checked = self._checked and self._checked.get(os.fstat(connection.fileno()).st_ino)
        if not checked:
            return
        try:
            self._judge(checked, data)
        except PermissionError:
            # Some clients overlook a failed write, and would wait for the answer for ever.
            with contextlib.suppress(TypeError, OSError):
                _socket.socket.shutdown(connection, _socket.SHUT_RDWR)
            raise

    def _judge(self, connection: _Connection, data: Any) -> None:
        head, peer = bytes(data[:HEAD_BYTES]), connection.peer
        request, named = _REQUEST.match(head), _HOST.search(head)
        if request is None and (
            connection.has_begun or head.startswith(_TLS_HANDSHAKE) or not head
        ):
            connection.has_begun |= bool(head)
            return
        method = request.group(1).decode() if request else ""
        if request and named and not peer.is_socket:
            with contextlib.suppress(ValueError):
                peer = parse_endpoint(named.group(1).decode("latin-1"))
        reads = method in READS and b"\r\nupgrade:" not in head.lower()
        ports = [peer.port] if peer.port else [80, 443]
        allowed = [host for port in ports for host in hosts_allowed_at(port, self._allowed)]
        if reads or None in allowed or peer.host in allowed:
            connection.has_begun = method != "CONNECT"
            return
        # Not the path: a webhook's is its password.
        refusal = incidents.refusal(str(peer), "" if method in READS else method)
        if refusal not in self._refused:
            self._refused.add(refusal)
            incidents.record(self._scratch, refusal)
        raise PermissionError("whyidle's protection " + refusal)


def _with_flag(flag: int, connect: Callable[..., None], connection: Any, address: Any) -> None:
    usual = fcntl.fcntl(connection, fcntl.F_GETFL)
    fcntl.fcntl(connection, fcntl.F_SETFL, usual | flag)
    try:
        connect(connection, address)
    finally:
        fcntl.fcntl(connection, fcntl.F_SETFL, usual)


def _connect_to_worker(connection: Any, address: Any) -> bool:
    """Connect to a loader's worker without asking the supervisor, which would slow each batch."""
    import ctypes

    number = CONNECT_CALL.get(os.uname().machine)
    if number is None or connection.family != _socket.AF_UNIX:
        return False
    name = struct.pack("H", _socket.AF_UNIX) + os.fsencode(address)
    words = [ctypes.c_long(each) for each in (number, connection.fileno(), len(name), OWN_WORKER)]
    return not _libc().syscall(words[0], words[1], name, words[2], *[words[3]] * 3)


@functools.lru_cache(maxsize=None)
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)
