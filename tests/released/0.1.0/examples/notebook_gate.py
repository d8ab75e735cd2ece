# %%
from dataclasses import replace

import pandas as pd

import specdec

trace = specdec.load_trace("../experiments/records/gates/mtp-trace")
design, judge = (replace(trace, outputs=trace.outputs[first::2]) for first in (0, 1))

frame = design.frame().query("reached and first_choice")
calibration = frame.groupby(frame.confidence.round(1)).accepted.mean()
axes = calibration.plot(marker="o", figsize=(4, 3), xlabel="Confidence", ylabel="Share accepted")
axes.plot([0, 1], [0, 1], ":", color="grey")


# %%
class ChanceGate(specdec.Gate):
    def __init__(self, floor):
        super().__init__(width=8)
        self.floor = floor

    def plan(self, situation):
        return [candidate.limit for candidate in situation.candidates]

    def keep(self, state, drafted, features):
        chance = 1.0
        for count, confidence in enumerate(features["confidence"]):
            chance *= confidence
            if chance < self.floor:
                return count
        return drafted

    def goes_on(self, state, features):
        drafted = len(features["confidence"])
        return self.keep(state, drafted, features) == drafted


floors = pd.Series(
    {
        floor: specdec.replay(design, ChanceGate(floor)).speedup
        for floor in (0.05, 0.1, 0.2, 0.3, 0.5)
    }
)
floors.round(2)

# %%
gates = {
    "fixed 3": specdec.FixedGate(3),
    "reference": specdec.ReferenceGate(),
    "cost": specdec.CostGate(),
    "chance": ChanceGate(floors.idxmax()),
}
tables = {"measured": trace.costs} | {
    name: specdec.CostTable.load(name) for name in ("m1-max", "1-or-64")
}
pd.DataFrame(
    {
        name: {own: specdec.replay(judge, gate, table).speedup for own, gate in gates.items()}
        for name, table in tables.items()
    }
).round(2)

# %%
specdec.check_gate(gates["chance"])
