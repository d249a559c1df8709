"""Tiny random checkpoints, laid out on disk as the real ones are."""

from tests.checkpoints.families import FAMILIES
from tests.checkpoints.models import tiny

__all__ = ["FAMILIES", "tiny"]
