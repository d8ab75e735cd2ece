specdec recommend target=smollm2-360m data.path=prompts.jsonl
specdec run --compare target=smollm2-360m drafter=mtp gate=cost,bandit,heuristic data.limit=12
specdec run --compare target=smollm2-360m drafter=ngram target.weights=q8,q4-calibrated
specdec run target=smollm2-360m drafter=mtp data.limit=10 output_dir=why
specdec report runs=why
specdec run --compare data=gsm8k data.limit=100 max_tokens=400 target.weights=q8,q4-calibrated
