"""Warnings for the trainer. They go to the `shardfeed` logger, and so to its handlers."""

import logging

from shardfeed.protocol.text import printable


def warn(message: str) -> None:
    logging.getLogger("shardfeed").warning("shardfeed: %s", printable(message))
