# @package _global_
# What `make run` runs: the 360M with n-gram lookup, the small model and the two trained drafters.
defaults:
  - /drafter@also.model: model
  - /drafter@also.mtp: mtp
  - /drafter@also.dflash2: dflash2
  - override /target: smollm2-360m
  - override /drafter: ngram

data:
  limit: 15
max_tokens: 64
