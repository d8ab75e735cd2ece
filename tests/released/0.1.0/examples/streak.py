import specdec


class StreakGate(specdec.Gate):
    def start(self):
        return {"streak": 0}  # all that it learns goes here, never on self

    def plan(self, situation):
        return [1 + candidate.state["streak"] for candidate in situation.candidates]

    def observe(self, state, drafted, accepted):
        state["streak"] = state["streak"] + 1 if accepted else 0

    def notes(self, state):
        return {"streak": state["streak"]}  # the column gate.streak of rounds.parquet
