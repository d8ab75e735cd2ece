"""What the tests of several releases ask of a result."""

import numpy as np
import pandas as pd

import specdec

SHORT = "max_tokens=16"
NO_TUNING = "costs=written.yaml"  # where measuring a table is not what the example is about


def lossless(folder):
    """The one run in the folder, which must have given plain decoding's tokens."""
    records = specdec.load_runs(folder)
    assert list(records.runs.identical) == [1]
    return records.runs.iloc[0], records.rounds


def assert_holds(frame, stored):
    """`frame` has every stored column, and may have more."""
    found, stored = (f[list(stored)].reset_index(drop=True).astype(object) for f in (frame, stored))
    pd.testing.assert_frame_equal(found.fillna(np.nan), stored.fillna(np.nan))


def plain_text(model, weights, prompt):
    target = specdec.load_target(model, weights=weights)
    return specdec.generate(target, prompt, max_tokens=16).text + "\n"
