"""Pure functions from records to metrics, tables and figures. Nothing here loads MLX."""

from specdec.analysis.metrics import summarise
from specdec.analysis.records import load_runs, read_summary
from specdec.analysis.tables import format_curves, format_summaries

__all__ = ["format_curves", "format_summaries", "load_runs", "read_summary", "summarise"]
