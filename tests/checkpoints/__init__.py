"""Tiny random checkpoints, laid out on disk as the real ones are."""

from tests.checkpoints.additions import dflash, eagle, lora, merged, with_mtp
from tests.checkpoints.formats import FORMATS
from tests.checkpoints.models import FAMILIES, tiny
from tests.checkpoints.quantise import dequantised, quantised
from tests.checkpoints.vision import image_prompt

__all__ = [
    "FAMILIES",
    "FORMATS",
    "dequantised",
    "dflash",
    "eagle",
    "image_prompt",
    "lora",
    "merged",
    "quantised",
    "tiny",
    "with_mtp",
]
