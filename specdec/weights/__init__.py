"""Weight formats."""

from specdec.weights.converter import Converter

__all__ = ["Converter"]
