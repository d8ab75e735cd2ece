specdec run target=smollm2-135m data.limit=3 drafter=none drafter._target_=pairs.PairDrafter +drafter.min_count=2
specdec train target=smollm2-135m drafter=none drafter._target_=cell.CellDrafter data.path=prompts.jsonl output_dir=cell
specdec run target=smollm2-135m data.limit=3 drafter=none drafter._target_=cell.CellDrafter +drafter.path=cell
