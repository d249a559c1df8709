"""Tiny random checkpoints, laid out on disk as the real ones are."""

from tests.checkpoints.families import FAMILIES
from tests.checkpoints.formats import FORMATS
from tests.checkpoints.models import tiny
from tests.checkpoints.quantise import dequantised, quantised

__all__ = ["FAMILIES", "FORMATS", "dequantised", "quantised", "tiny"]
