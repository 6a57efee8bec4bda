"""Judges a trial's connections: its own processes, name look-ups and the GPU's driver may pass."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from whyidle.probe.protect import incidents
from whyidle.probe.protect.hosts import Endpoint, hosts_allowed_at
from whyidle.probe.protect.network import ASKS_ONLY, CONNECT_CALL, OWN_WORKER, SENDS_ONLY_READS
from whyidle.sandbox.system_calls import MACHINES, Call, Rule, Verdict

DNS_PORT = 53
LOOK_UP_SOCKETS = (
    "/run/nscd/",
    "/run/systemd/resolve/",
    "/run/systemd/userdb/",
    "/run/systemd/machine/",
    "/run/avahi-daemon/",
    "/run/nslcd/",
    "/run/samba/winbindd/",
    "/var/lib/sss/pipes/nss",
)
DRIVER_SOCKETS = ("/run/nvidia", "/tmp/nvidia-mps/", "@nvidia", "@cuda-")
_LISTENING = "0A"
_ANY_POINTER = 2**64 - 1


class Connections:
    def __init__(self, allowed: Sequence[Endpoint], record: Callable[[str], None]) -> None:
        self._allowed = allowed
        self._record = record
        self._open_sockets = {_real(each.host or "") for each in allowed if each.is_socket}
        self._open_ports: set[tuple[str, Endpoint]] = set()
        self._own_inodes: set[str] = set()
        self._addresses: dict[str, set[str]] = {}  # That each allowed name has had.
        mps = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
        self._services = (*LOOK_UP_SOCKETS, *DRIVER_SOCKETS, *([_real(mps) + "/"] if mps else []))

    def rules(self) -> list[Rule]:
        connect = CONNECT_CALL[MACHINES[0]], CONNECT_CALL[MACHINES[1]]
        return [
            Rule(connect, self._connect, unless_marked=OWN_WORKER),
            Rule((49, 200), self._bind),
            Rule((50, 201), self._listen),
            Rule((44, 206), self._send_to, only_if=(4, _ANY_POINTER)),
            # Given this flag, sendmsg connects.
            Rule((46, 211), lambda call: errno.EOPNOTSUPP, only_if=(2, socket.MSG_FASTOPEN)),
        ]

    def _listen(self, call: Call) -> None:
        self._own_inodes.add(str(os.stat(call.file(call.integer(0))).st_ino))

    def _bind(self, call: Call) -> None:
        self._listen(call)
        peer = _endpoint(call, 1)[1]
        if peer and peer.host and peer.is_socket and not _socket_exists(peer.host):
            self._open_sockets.add(peer.host)

    def _send_to(self, call: Call) -> Verdict:
        family, peer = _endpoint(call, 4)
        verdict = self._judge(call, family, peer)
        if verdict == errno.EPERM:
            self._record(incidents.refusal(str(peer or "a socket of another kind")))
        return verdict

    def _connect(self, call: Call) -> Verdict:
        (family, peer), number = _endpoint(call, 1), call.integer(0)
        verdict = self._judge(call, family, peer)
        if verdict is not None and peer and _protocol(call) == "udp":
            return _connect_muted(call, family, peer)
        flags = call.file_flags(number) if verdict else 0
        if flags & SENDS_ONLY_READS:
            return None
        if verdict == errno.EPERM and not flags & ASKS_ONLY:
            self._record(incidents.refusal(str(peer or "a socket of another kind")))
        return verdict

    def _judge(self, call: Call, family: int, peer: Endpoint | None) -> Verdict:
        if peer is None or peer.host is None:
            return None if family in (socket.AF_UNSPEC, socket.AF_NETLINK) else errno.EPERM
        if peer.is_socket:
            is_open = peer.host in self._open_sockets or peer.host.startswith(self._services)
            return errno.EPERM if not is_open and _socket_exists(peer.host) else None
        protocol = _protocol(call)
        if peer.port == DNS_PORT or (protocol, peer) in self._open_ports:
            return None
        if not self._is_allowed(peer):
            if not _is_this_machine(peer.host):
                return errno.EPERM
            if not (listeners := _listeners(protocol, peer.port or 0)):
                return errno.ECONNREFUSED  # A rank may be waiting for its leader to begin.
            if not listeners <= self._own_inodes:
                return errno.EPERM
        self._open_ports.add((protocol, peer))
        return None

    def _is_allowed(self, peer: Endpoint) -> bool:
        for host in hosts_allowed_at(peer.port, self._allowed):
            known = self._addresses.setdefault(host or "", set())
            if host and peer.host not in known:
                with contextlib.suppress(OSError, UnicodeError):
                    known.update(str(each[4][0]) for each in socket.getaddrinfo(host, None))
            if host is None or peer.host in known:
                return True
        return False


def _endpoint(call: Call, place: int) -> tuple[int, Endpoint | None]:
    """Return the family and the address in that argument, whose length is in the next."""
    raw = call.read(call.arguments[place], min(call.integer(place + 1), 128)).ljust(2, b"\0")
    family, port = struct.unpack_from("H", raw)[0], int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET:
        return family, Endpoint(str(ipaddress.IPv4Address(raw[4:8])), port)
    if family == socket.AF_INET6:
        address = ipaddress.IPv6Address(raw[8:24])
        return family, Endpoint(str(address.ipv4_mapped or address), port)
    if family != socket.AF_UNIX:
        return family, None
    if raw[2:3] in (b"", b"\0"):
        return family, Endpoint(os.fsdecode(raw[2:].replace(b"\0", b"@")) or "@", None)
    return family, Endpoint(call.resolve(os.fsdecode(raw[2:].partition(b"\0")[0])), None)


def _real(name: str) -> str:
    return name if name.startswith("@") else os.path.realpath(name)


def _protocol(call: Call) -> str:
    name = os.getxattr(call.file(call.integer(0)), "system.sockprotoname")
    return "udp" if name.startswith(b"UDP") else "tcp"


def _socket_exists(name: str) -> bool:
    if not name.startswith("@"):
        return os.path.exists(name)
    return b" %b\n" % os.fsencode(name) in Path("/proc/net/unix").read_bytes()


def _is_this_machine(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as test:
        test.bind((address, 0))
        return True
    return False


def _listeners(protocol: str, port: int) -> set[str]:
    """Return the inodes of the sockets that would answer on that port."""
    tables = [Path("/proc/net", protocol + version) for version in ("", "6")]
    rows = (n.split() for each in tables if each.exists() for n in each.read_text().splitlines())
    on_port = (row for row in rows if row[1].endswith(f":{port:04X}"))
    return {row[9] for row in on_port if protocol == "udp" or row[3] == _LISTENING}


def _connect_muted(call: Call, family: int, peer: Endpoint) -> Verdict:
    """Programs connect a UDP socket to learn their own address. They get one that cannot send."""
    number, host = call.integer(0), peer.host or ""
    host = f"::ffff:{host}" if family == socket.AF_INET6 and ":" not in host else host
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as muted:
            muted.setblocking(not call.file_flags(number) & os.O_NONBLOCK)
            muted.connect((host, peer.port))
            muted.shutdown(socket.SHUT_WR)
            call.replace_file(number, muted.fileno())
    except OSError as error:
        return error.errno
    return 0
