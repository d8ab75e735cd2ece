"""Pure functions from records to metrics and intervals. Nothing here loads MLX."""

from specdec.analysis.metrics import summarise
from specdec.analysis.records import load_runs, read_summary
