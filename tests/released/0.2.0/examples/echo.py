import specdec


class EchoDrafter(specdec.Drafter):
    def propose(self, state, width):
        *earlier, latest = state.tokens  # the prompt, and the answer so far
        if latest not in earlier:
            return specdec.Draft()
        after = len(earlier) - earlier[::-1].index(latest)
        return specdec.Draft(state.tokens[after : after + width])
