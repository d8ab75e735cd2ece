specdec run target=smollm2-360m drafter=mtp +drafter@also.ngram=ngram data.limit=10
specdec generate target=smollm3-3b drafter=model drafter.path=HuggingFaceTB/SmolLM2-135M-Instruct prompt=Hi
specdec trace drafter=mix drafter@drafter.parts.second=model data.path=tuning.jsonl output_dir=mix-trace
specdec run drafter=mix drafter@drafter.parts.second=model drafter.calibration=mix-trace drafter.enough=0.8
specdec run drafter=model drafter.draft_vocab=4096
specdec run target=gemma4-e2b drafter=assistant
