import specdec

rounds = specdec.load_runs("experiments/records/headline").rounds
print(rounds.groupby("drafted").emitted.mean())  # tokens gained, by the draft's length
