"""What a drafter or a gate needs and offers is worked out from what it defines."""

from support.doubles import decode

import specdec
from drafters import MixDrafter, ModelDrafter, MtpDrafter, NgramDrafter, SkipDrafter, SuffixDrafter
from specdec.speculation import gate_traits_of, traits_of


class Tapping(NgramDrafter):
    def attach(self, target):
        self.taps = (target.depth - 1,)

    def commit(self, state, tokens, taps):
        assert [len(states) for states in taps.values()] == [len(tokens)]


class FirstPart(specdec.CompositeDrafter):
    taps = ("final",)

    def propose(self, state, width):
        return self.parts[0].propose(state.cursors[0].catch_up(), width)


def test_a_wrapper_learns_or_attaches_only_if_a_part_does():
    plain = traits_of(MixDrafter([NgramDrafter(), NgramDrafter(1)]))
    assert not (plain.learns or plain.attaches)
    nested = traits_of(FirstPart([MixDrafter([Tapping(), SuffixDrafter()])]))
    assert nested.observes and nested.has_state and nested.attaches
    assert not (nested.branches or nested.batches)


def test_a_wrapper_asks_for_the_taps_that_a_part_settles_on(target):
    prompt, wrapper = [1, 2, 3, 1, 2, 3, 1, 2], FirstPart([Tapping(1)])
    result = decode(target, prompt, wrapper, max_tokens=24)
    assert wrapper.taps == ("final", target.depth - 1)
    assert result.tokens == decode(target, prompt, max_tokens=24).tokens
    assert any(round.width for round in result.rounds)


def test_which_drafters_train_and_export():
    found = map(traits_of, [NgramDrafter(), SkipDrafter(), ModelDrafter(), MtpDrafter()])
    assert [(each.trains, each.exports) for each in found] == [
        (False, False),
        (False, False),
        (True, False),
        (True, False),
    ]


def test_a_gate_needs_no_width():
    class Bare(specdec.Gate):
        def plan(self, situation):
            return [99] * len(situation.candidates)

    assert Bare().width == 8
    assert not gate_traits_of(Bare()).learns
    assert gate_traits_of(specdec.BanditGate()).learns
