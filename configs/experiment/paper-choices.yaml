# @package _global_
# Candidates for the headline that replay cannot price, beside the small model alone.
defaults:
  - /drafter@also.q8: mix
  - /drafter@also.q6: mix
  - override /drafter@also.q8.parts.second: model
  - override /drafter@also.q6.parts.second: model

also:
  q8:
    enough: 0.6
    parts:
      second: {prompt_tokens: 192}
  q6:
    enough: 0.55
    parts:
      second: {weights: q6, prompt_tokens: 192}
