"""The built-in acceptance rules, by name."""

from specdec.errors import SpecdecError
from specdec.sampling.recursive import Recursive
from specdec.sampling.rejection import AcceptRule, Block, Match, Ratio
from specdec.sampling.traversal import Traversal
from specdec.sampling.typical import Typical

RULES = {
    rule.name: rule for rule in (Match(), Ratio(), Block(), Recursive(), Traversal(), Typical())
}


def find_rule(rule: str | AcceptRule) -> AcceptRule:
    if isinstance(rule, AcceptRule):
        return rule
    if not isinstance(rule, str) or rule not in RULES:
        raise SpecdecError(
            f"Unknown acceptance rule {rule!r}. "
            f"Choose from {', '.join(RULES)}, or give a specdec.AcceptRule object."
        )
    return RULES[rule]


def is_proved(rule: AcceptRule) -> bool:
    """Whether it is one of ours that its paper proves lossless. A user's can only be tried."""
    return rule in RULES.values() and not rule.lossy
