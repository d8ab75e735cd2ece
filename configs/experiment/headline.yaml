# @package _global_
# The fastest lossless set-up found for the 1.7B at 4 bits, chosen on training prompts: n-gram
# lookup where its match is long, and otherwise the 135M at 4 bits with a 6-bit head. For the paper's
# prompts, add data=spec-bench data.path=question.jsonl.
defaults:
  - override /target: smollm2-1.7b
  - override /drafter: mix
  - override /drafter@drafter.parts.second: model

drafter:
  enough: 0.5
  parts:
    second: {weights: "q4-calibrated+embed_tokens:q6", prompt_tokens: 96}
