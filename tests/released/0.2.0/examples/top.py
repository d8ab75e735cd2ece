import specdec


class TopThree(specdec.AcceptRule):
    lossy = True
    when_greedy = True  # so it is also called at temperature 0, where p is the plain softmax

    def accept(self, p, q, draft, rng):
        for i, token in enumerate(draft):
            if (p[i] > p[i][token]).sum() >= 3:
                return [*draft[:i], rng.pick(p[i])]
        return [*draft, rng.pick(p[-1])]
