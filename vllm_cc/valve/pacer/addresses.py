"""Where the pacer listens, and where it forwards."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from vllm_cc.errors import CcError

_UNIX = re.compile(r"(?:http\+)?unix:(?://)?(.*)|(\.{0,2}/.*)")


@dataclass(frozen=True)
class UpstreamAddress:
    base_url: str
    socket_path: str | None = None

    def __str__(self) -> str:
        return f"unix:{self.socket_path}" if self.socket_path else self.base_url

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.base_url).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost"
        return address.is_loopback or address.is_unspecified


def parse_upstream(text: str) -> UpstreamAddress:
    text = text.strip()
    if unix := _UNIX.fullmatch(text):
        if not (path := unix[2] or unquote(unix[1])):
            raise CcError("the socket's path is missing; write it like unix:/run/vllm.sock")
        return UpstreamAddress("http://localhost", path)
    if "@" in text:
        raise CcError("the URL must hold no credentials: each client sends its own API key")
    if text.lstrip(":").isdecimal():
        text = f"127.0.0.1:{text.lstrip(':')}"
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[^!-~]|[?#]", text):
        raise CcError(
            f"{text!r} is not a server's address; "
            "write it like http://127.0.0.1:8000 or unix:/run/vllm.sock"
        )
    # An SDK's base URL ends in /v1, and each request's path has that already.
    prefix = url.path.rstrip("/").removesuffix("/v1")
    return UpstreamAddress(f"{url.scheme}://{url.netloc}{prefix}")


def parse_listen(text: str) -> tuple[str, int]:
    """A port alone means loopback, and `:PORT` means every interface."""
    address = re.sub(r"^https?://", "", text.strip()).rstrip("/")
    host, colon, port = address.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise CcError(f"{text!r} is not HOST:PORT; write it like 0.0.0.0:8443 or [::1]:8443")
    return (host.strip("[]") if colon else "127.0.0.1"), int(port)
