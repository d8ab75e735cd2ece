"""Weight formats."""

from specdec.weights.converter import Converter
