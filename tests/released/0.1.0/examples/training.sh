specdec train target=smollm2-135m drafter=mtp data.path=prompts.jsonl output_dir=my-mtp
specdec run target=smollm2-135m drafter=mtp drafter.path=my-mtp
specdec train experiment=train-mtp data.path=prompts/train.jsonl output_dir=mtp
specdec train experiment=train-dflash2 data.path=prompts/train.jsonl output_dir=dflash2
