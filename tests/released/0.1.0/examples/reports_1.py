import specdec

records = specdec.load_runs("experiments/records/depth")
print(
    records.runs.pivot(
        index="config.gate.width", columns="config.drafter.acceptance", values="speedup"
    )
)
print(records.rounds.groupby("run").accepted.mean())
