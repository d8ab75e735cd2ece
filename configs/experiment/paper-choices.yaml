# @package _global_
# Candidates for the headline that replay cannot price, beside the small model alone.
defaults:
  - /drafter@also.q6: mix
  - /drafter@also.q4: mix
  - /drafter@also.q6-head: mix
  - override /drafter@also.q6.parts.second: model
  - override /drafter@also.q4.parts.second: model
  - override /drafter@also.q6-head.parts.second: model

also:
  q6:
    enough: 0.55
    parts:
      second: {weights: q6, prompt_tokens: 192}
  q4:
    enough: 0.5
    parts:
      second: {weights: q4, prompt_tokens: 96}
  q6-head:
    enough: 0.5
    parts:
      second: {weights: "q4+embed_tokens:q6", prompt_tokens: 96}
