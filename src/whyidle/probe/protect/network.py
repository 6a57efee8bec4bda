"""Refuses HTTP requests that change something, at the socket that every Python client writes to."""

import _socket
import contextlib
import re
from typing import Any, Callable, Sequence

from ..core.imports import after_import
from . import incidents

HEAD_BYTES = 8192
_REQUEST = re.compile(rb"(PUT|PATCH|DELETE|POST) ([^\s?]+)\S* HTTP/1\.[01]\r\n")
_HOST = re.compile(rb"\r\nhost: *(\[[^\]]+\]|[^\s:]+)", re.IGNORECASE)
# Logging in, searching and asking a model are POSTs that change nothing. By the end of the URL:
_ONLY_READS = re.compile(
    r"([/:]((access_?)?token|login|authenticate|search|query|list|completions|v1/messages|embed"
    r"|embeddings|generate(Content|_stream)?|predict|infer|score|rerank|tokenize)/?"
    r"|/paths-info/[^/]+|^sts\.[^/]+/)$",
    re.IGNORECASE,
)
# Cloud clients get their credentials with a PUT.
_CREDENTIALS = "/latest/api/token"


def install(scratch: str, allowed_hosts: Sequence[str]) -> None:
    def check(connection: Any, data: Any) -> None:
        if not isinstance(data, (bytes, bytearray, memoryview)) or getattr(data, "ndim", 1) != 1:
            return
        if bytes(data[:1]) not in (b"P", b"D"):
            return
        head = bytes(data[:HEAD_BYTES])
        request, named = _REQUEST.match(head), _HOST.search(head)
        if request is None:
            return
        method, path = (each.decode("latin-1") for each in request.groups())
        host = named.group(1).decode("latin-1").lower() if named else "an unnamed host"
        reads = _ONLY_READS.search(host + path) if method == "POST" else path == _CREDENTIALS
        if not reads and host not in allowed_hosts:
            # Not the path: a webhook's is its password.
            incidents.record(scratch, "refused to send %s to %s" % (method, host))
            # Some clients overlook a failed write, and would wait for the answer for ever.
            with contextlib.suppress(TypeError, OSError):
                _socket.socket.shutdown(connection, _socket.SHUT_RDWR)
            raise PermissionError("a whyidle trial may not send %s to %s" % (method, host))

    def guard_sockets(socket: Any) -> None:
        _guard(socket.socket, ("send", "sendall"), check)
        send_parts = socket.socket.sendmsg

        def sendmsg(self: Any, buffers: Any, *args: Any) -> Any:
            parts = list(buffers)
            check(self, parts[0] if parts else None)
            return send_parts(self, parts, *args)

        socket.socket.sendmsg = sendmsg

    def guard_tls(ssl: Any) -> None:
        _guard(ssl.SSLSocket, ("send", "write"), check)
        _guard(ssl.SSLObject, ("write",), check)
        offer = ssl.SSLContext.set_alpn_protocols
        # HTTP/2 compresses its requests, so servers are not offered it beside HTTP/1.1.
        ssl.SSLContext.set_alpn_protocols = lambda self, names: offer(
            self, ["http/1.1"] if "http/1.1" in names else names
        )

    after_import("socket", guard_sockets)
    after_import("ssl", guard_tls)
    after_import("OpenSSL.SSL", lambda ssl: _guard(ssl.Connection, ("send", "sendall"), check))


def _guard(kind: Any, names: Sequence[str], check: Callable[[Any, Any], None]) -> None:
    def guarded(send: Any) -> Any:
        def checked(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
            check(self, data)
            return send(self, data, *args, **kwargs)

        return checked

    for name in names:
        setattr(kind, name, guarded(getattr(kind, name)))
