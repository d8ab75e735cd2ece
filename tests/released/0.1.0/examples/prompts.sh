specdec run data=gsm8k data.limit=20
specdec run data=spec-bench data.path=question.jsonl data.limit=24
