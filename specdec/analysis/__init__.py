"""Pure functions from records to metrics and tables. Nothing here loads MLX."""

from specdec.analysis.metrics import summarise
from specdec.analysis.tables import format_curves, format_summaries

__all__ = ["format_curves", "format_summaries", "summarise"]
