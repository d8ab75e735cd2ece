specdec run target=smollm2-360m drafter=ngram data.path=prompts.txt data.limit=20
specdec run target.path=Qwen/Qwen3-0.6B drafter=ngram chat.template_kwargs.enable_thinking=false
