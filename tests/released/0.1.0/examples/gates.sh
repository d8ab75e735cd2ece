specdec run gate=fixed gate.width=4 gate.nodes=24
specdec run target=smollm2-135m drafter=ngram data.limit=3 gate._target_=streak.StreakGate
