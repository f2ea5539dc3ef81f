"""The addresses that the daemon listens on."""

from shardfeed.protocol.endpoint import Address, parse_tcp


def parse_bind(text: str) -> Address:
    return _to_listen_on(text, example="tcp://127.0.0.1:5555")


def parse_host_and_port(text: str) -> Address:
    return _to_listen_on(f"tcp://{text}", example="127.0.0.1:9464")


def _to_listen_on(endpoint: str, example: str) -> Address:
    if (address := parse_tcp(endpoint)) is None:
        raise ValueError(f'it must look like "{example}", with a port from 1 to 65535')
    return address._replace(host="0.0.0.0") if address.host == "*" else address
