"""The kernel's counts of the bytes that cross a socket.

libzmq shows only whole messages. These counts tell a large message on a slow link from a silent daemon.
"""

import fcntl
import socket
import struct
import sys
import termios
from typing import NamedTuple

# `tcpi_bytes_acked` and `tcpi_bytes_received`, in `struct tcp_info` of <linux/tcp.h>.
_LINUX_TCP = struct.Struct("=120xQQ")
_LINUX_TCP_INFO = 11
_LINUX_SO_PEEK_OFF = 42
_LARGEST_OFFSET = (1 << 31) - 1
# `tcpi_txbytes`, `tcpi_txretransmitbytes` and `tcpi_rxbytes`, in `struct tcp_connection_info` of
# Apple's <netinet/tcp.h>.
_MACOS_TCP = struct.Struct("=64xQQ8xQ")
_MACOS_TCP_CONNECTION_INFO = 0x106


class ByteCounts(NamedTuple):
    """Two numbers, each of which changes when bytes move in its direction. They are not totals."""

    sent: int
    received: int


def byte_counts(link: socket.socket) -> ByteCounts | None:
    """Return the socket's counts, or None where the kernel keeps none.

    That is so for a local socket on macOS, and in some sandboxes.
    """
    is_local = link.family == socket.AF_UNIX
    try:
        if sys.platform == "linux":
            return _linux_local(link) if is_local else _linux_tcp(link)
        if sys.platform == "darwin" and not is_local:
            return _macos_tcp(link)
    except (OSError, struct.error):
        pass
    return None


def _linux_tcp(link: socket.socket) -> ByteCounts | None:
    info = link.getsockopt(socket.IPPROTO_TCP, _LINUX_TCP_INFO, _LINUX_TCP.size)
    acknowledged, received = _LINUX_TCP.unpack(info)
    # The SYN counts as a byte, so 0 comes from a kernel that leaves these fields empty.
    return ByteCounts(acknowledged, received) if acknowledged else None


def _linux_local(link: socket.socket) -> ByteCounts:
    """Return counts for a Unix socket, from the size of its send queue and from its peek offset.

    The peek offset falls by one for each byte that is read. libzmq never peeks, so we are free to set it.
    """
    if link.getsockopt(socket.SOL_SOCKET, _LINUX_SO_PEEK_OFF) <= 0:
        link.setsockopt(socket.SOL_SOCKET, _LINUX_SO_PEEK_OFF, _LARGEST_OFFSET)
    (unread_by_peer,) = struct.unpack("i", fcntl.ioctl(link, termios.TIOCOUTQ, bytes(4)))
    return ByteCounts(unread_by_peer, link.getsockopt(socket.SOL_SOCKET, _LINUX_SO_PEEK_OFF))


def _macos_tcp(link: socket.socket) -> ByteCounts:
    info = link.getsockopt(socket.IPPROTO_TCP, _MACOS_TCP_CONNECTION_INFO, _MACOS_TCP.size)
    sent, sent_again, received = _MACOS_TCP.unpack(info)
    return ByteCounts(sent - sent_again, received)
