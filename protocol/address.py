"""TCP addresses, as clients and the configuration write them."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import urlsplit

_HOST = re.compile(r"[\w.*:-]+", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_tcp(text: str) -> Address | None:
    """None unless `text` is tcp://HOST:PORT, with nothing more."""
    try:
        parts = urlsplit(text)
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    if text != f"tcp://{parts.netloc}" or "@" in text or not (host and port):
        return None
    return Address(host, port) if _HOST.fullmatch(host) else None
