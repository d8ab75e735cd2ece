"""What no gate can beat on a trace."""

from collections.abc import Container, Sequence

from specdec.speculation import Prices


def oracle_ms(
    runs: Sequence[int],
    limits: Sequence[int],
    first_context: int,
    prices: Prices,
    spared: Container[int] = (),
) -> float:
    """The least time in which chains of any widths could emit an output.

    For each anchor, `runs` has how many draft tokens are right, and `limits` the widest allowed.
    Drafting is free at the anchors in `spared`.
    """
    best = [0.0] * (len(runs) + 1)  # from each anchor to the end
    for anchor in reversed(range(len(runs))):
        context, run = first_context + anchor, runs[anchor]
        # Past the run a width gains nothing, but may cost less where the table dips.
        widths = range(limits[anchor] + 1)
        drafting = [0.0 if anchor in spared else prices.draft(width, context) for width in widths]
        best[anchor] = min(
            min(drafting[width:])  # a gate may draft deeper, and keep less
            + prices.verify(width + 1, context)
            + best[min(anchor + min(width, run) + 1, len(runs))]
            for width in widths
        )
    return best[0]
