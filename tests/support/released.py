"""What tests/daemon/test_config.py and test_dependencies.py import."""

from tests.support.repository import REPOSITORY

__all__ = ["REPOSITORY"]
