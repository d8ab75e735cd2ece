specdec train drafter=model drafter.prompt_tokens=128 data.path=prompts.jsonl output_dir=my-model
specdec run drafter=model drafter.path=my-model drafter.prompt_tokens=128 drafter.weights=q4-calibrated
specdec train target=smollm2-360m drafter=mtp train.init=smollm2-360m-mtp train.learning_rate=0.001 data.path=prompts.jsonl output_dir=tuned
mlx.launch -n 2 -- specdec train drafter=mtp target.threads=4 data.path=prompts.jsonl output_dir=my-mtp
specdec export target=smollm2-360m drafter=dflash2 export.format=speculators output_dir=exported
specdec train experiment=train-model data.path=prompts/train.jsonl output_dir=model
specdec train experiment=fine-tune-mtp data.path=prompts/train.jsonl output_dir=mtp
specdec train experiment=fine-tune-dflash2 data.path=prompts/train.jsonl output_dir=dflash2
