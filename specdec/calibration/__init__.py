"""Measures what a model's matrices are fed, so that rounding can spare the inputs that matter."""

from specdec.calibration.drafters import measure_drafter
from specdec.calibration.models import cached_statistics, find_calibration
