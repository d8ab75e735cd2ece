"""Weight formats."""

from specdec.weights.formats import FORMATS, Converter

__all__ = ["FORMATS", "Converter"]
