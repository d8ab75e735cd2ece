specdec run target=smollm3-3b chat.template_kwargs.enable_thinking=false drafter.prompt_tokens=96 \
  drafter.weights=q4-calibrated+embed_tokens:q6 data=spec-bench data.path=question.jsonl data.limit=12
