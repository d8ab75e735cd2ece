# @package _global_
# The fastest lossless set-up found for the 1.7B at q4, chosen on training prompts: n-gram lookup
# where its match is long, and otherwise the 135M at 6 bits. For the paper's prompts, add
# data=spec-bench data.path=question.jsonl.
defaults:
  - override /target: smollm2-1.7b
  - override /drafter: mix
  - override /drafter@drafter.parts.second: model

drafter:
  enough: 0.55
  parts:
    second: {weights: q6, prompt_tokens: 192}
