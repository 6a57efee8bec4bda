"""What `--allow-host` names: a host, a host and port, a port, or a Unix socket."""

from typing import List, NamedTuple, Optional, Sequence


class Endpoint(NamedTuple):
    host: Optional[str]  # None for any. A socket's path begins with / or @.
    port: Optional[int]  # None for any.

    @property
    def is_socket(self) -> bool:
        return (self.host or "").startswith(("/", "@"))

    def __str__(self) -> str:
        host = "[%s]" % self.host if ":" in (self.host or "") and not self.is_socket else self.host
        return ":".join(str(each) for each in (host, self.port) if each is not None)


def parse_endpoint(text: str) -> Endpoint:
    """Raises ValueError. A URL stands for its host and port."""
    from urllib.parse import urlsplit

    if text.startswith(("/", "@")):
        return Endpoint(text, None)
    if text.count(":") > 1 and "[" not in text and "://" not in text:
        text = "[%s]" % text
    text = ":" + text if text.isdigit() else text
    parts = urlsplit(text if "://" in text else "//" + text)
    if not (parts.hostname or parts.port) or set(parts.hostname or "") & set("*, "):
        raise ValueError(text)
    return Endpoint(parts.hostname, parts.port)


def hosts_allowed_at(port: Optional[int], allowed: Sequence[Endpoint]) -> List[Optional[str]]:
    return [each.host for each in allowed if each.port in (None, port) and not each.is_socket]
