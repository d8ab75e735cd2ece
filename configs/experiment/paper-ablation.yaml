# @package _global_
# The headline, beside the steps that lead to it from the plainly rounded 135M.
defaults:
  - headline
  - /drafter@also.rounded: model
  - /drafter@also.calibrated: model
  - /drafter@also.vocabulary: model
  - /drafter@also.trained: model

also:
  rounded: {prompt_tokens: 128, weights: "q4+embed_tokens:q8"}
  calibrated: &calibrated {prompt_tokens: 128, weights: "q4-calibrated+embed_tokens:q8"}
  vocabulary: {<<: *calibrated, draft_vocab: 8192}
  trained: {<<: *calibrated, adapted: true}
