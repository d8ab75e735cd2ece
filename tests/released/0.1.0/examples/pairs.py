from collections import Counter, defaultdict

import specdec


class PairDrafter(specdec.Drafter):
    def __init__(self, min_count=1):
        self.min_count = min_count

    def start(self, context):
        # All that belongs to one sequence goes in its state, never on self.
        return {"tokens": context.tokens, "read": 2, "counts": defaultdict(Counter)}

    def propose(self, state, width):
        tokens, counts = state["tokens"], state["counts"]
        for i in range(state["read"], len(tokens)):
            counts[tokens[i - 2], tokens[i - 1]][tokens[i]] += 1
        state["read"] = max(2, len(tokens))

        text, confidence = list(tokens[-2:]), []
        while len(confidence) < width and (seen := counts[tuple(text[-2:])]):
            token, count = seen.most_common(1)[0]
            if count < self.min_count:
                break
            text.append(token)
            confidence.append(count / (seen.total() + 1))
        return specdec.Draft(text[2:], {"confidence": confidence})
