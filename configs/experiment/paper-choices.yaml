# @package _global_
# Candidates for the headline, to be run on training prompts.
defaults:
  - /drafter@also.q6: model
  - /drafter@also.q8: model
  - /drafter@also.mix: mix
  - /drafter@also.fitted: mix
  - /drafter@also.sparing: mix
  - override /drafter: model
  - override /drafter@also.mix.parts.second: model
  - override /drafter@also.fitted.parts.second: model
  - override /drafter@also.sparing.parts.second: model

drafter: &trained
  path: smollm2-1.7b-model
  weights: q4-calibrated+embed_tokens:q8
  prompt_tokens: 128
also:
  q6: {<<: *trained, weights: q6+embed_tokens:q8}
  q8: {<<: *trained, weights: q8}
  mix:
    enough: 0.5
    parts: {second: *trained}
  fitted:
    calibration: &fitted [0.429, 0.95, -0.814, 0.49, 1.165, -1.095, -0.182]
    parts: {second: *trained}
  sparing:
    enough: 0.7
    calibration: *fitted
    parts: {second: *trained}
