"""What a drafter or a gate needs and offers, by its attributes and the methods that it defines."""

from dataclasses import dataclass, replace

from specdec.speculation.protocols import Drafter, Gate, defines
from specdec.target import Tap


@dataclass(frozen=True)
class Traits:
    """A drafter's. `attach` may change the first five, which are its attributes of those names."""

    taps: tuple[Tap, ...]
    top_choices: int
    reads_cache: bool
    needs_continuation: bool
    expanded: bool
    attaches: bool  # it looks at the target before any use
    observes: bool  # it must be shown every pass
    has_state: bool  # it keeps what it learns in `state_dict`
    batches: bool  # it drafts for several sequences at once
    branches: bool  # it offers trees
    builds_trees: bool  # they come from `build_drafts` alone, if it is a `BuildsDrafts`
    trains: bool  # it has a loss, if it is a `LearnedDrafter`
    exports: bool  # speculators has a layout for it, if it is a `LearnedDrafter`

    @property
    def learns(self) -> bool:
        """Whether its drafts may depend on more than its own sequence's text."""
        return self.observes or self.has_state

    def with_part(self, part: "Traits") -> "Traits":
        """A drafter that drives another needs all that the other does, but offers no more."""
        return replace(
            self,
            taps=tuple(dict.fromkeys(self.taps + part.taps)),
            top_choices=max(self.top_choices, part.top_choices),
            reads_cache=self.reads_cache or part.reads_cache,
            needs_continuation=self.needs_continuation or part.needs_continuation,
            expanded=self.expanded or part.expanded,
            attaches=self.attaches or part.attaches,
            observes=self.observes or part.observes,
            has_state=self.has_state or part.has_state,
        )


def traits_of(drafter: Drafter) -> Traits:
    """What a drafter needs from the target, and what it offers."""
    proposes_trees = defines(drafter, "propose_trees")
    builds_drafts = defines(drafter, "build_drafts")
    traits = Traits(
        tuple(drafter.taps),
        drafter.top_choices,
        drafter.reads_cache,
        drafter.needs_continuation,
        drafter.expanded,
        attaches=defines(drafter, "attach"),
        observes=defines(drafter, "on_verify"),
        has_state=defines(drafter, "state_dict"),
        batches=defines(drafter, "propose_batch"),
        branches=proposes_trees or builds_drafts,
        builds_trees=builds_drafts and not proposes_trees,
        trains=defines(drafter, "loss"),
        exports=defines(drafter, "export"),
    )
    for part in drafter._parts_driven:
        traits = traits.with_part(traits_of(part))
    return traits


@dataclass(frozen=True)
class GateTraits:
    learns: bool  # it keeps what it learns across prompts in `state_dict`
    stops_drafts: bool  # it wants to be asked between a drafter's steps


def gate_traits_of(gate: Gate) -> GateTraits:
    return GateTraits(learns=defines(gate, "state_dict"), stops_drafts=defines(gate, "goes_on"))
