import specdec

trace = specdec.load_trace("mtp-trace")
result = specdec.replay(trace, specdec.CostGate(), specdec.CostTable.load("m1-max"))
print(result.speedup, result.oracle_speedup, result.summary())

frame = trace.frame()  # a pandas data frame, to train a gate on
print(frame[frame.reached].groupby(frame.confidence.round(1)).accepted.mean())

prices = trace.costs.prices(trace.about.drafter_key)
print(specdec.expected_speedup(acceptance=0.6, depth=3, prices=prices))  # the closed form
