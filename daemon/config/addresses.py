"""TCP addresses as the configuration writes them."""

import ipaddress
import re
from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.*-]+)):([0-9]{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[3]) < 65_536:
        raise ValueError('it needs a host and a port from 1 to 65535, as in "127.0.0.1:9464"')
    return Address("0.0.0.0" if match[2] == "*" else match[1] or match[2], int(match[3]))


def parse_bind(text: str) -> Address:
    try:
        if text.startswith("tcp://"):
            return parse_address(text.removeprefix("tcp://"))
    except ValueError:
        pass
    raise ValueError('it must look like "tcp://127.0.0.1:5555", with a port from 1 to 65535')
