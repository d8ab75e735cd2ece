"""What a fixed width gives, in closed form."""

from typing import TYPE_CHECKING

from specdec.errors import check_integer, check_number

if TYPE_CHECKING:
    from specdec.speculation import Prices


def expected_speedup(acceptance: float, depth: int, prices: "Prices", context: int = 128) -> float:
    """The speed-up from chains of `depth` tokens, each accepted with probability `acceptance`
    if those before it were.

    `prices` is `table.prices(drafter)`.
    """
    check_number("acceptance", acceptance, 0, 1)
    check_integer("depth", depth, 0, 255)
    tokens = sum(acceptance**i for i in range(depth + 1))
    round_ms = prices.draft(depth, context) + prices.verify(depth + 1, context)
    return tokens * prices.verify(1, context) / round_ms
