# @package _global_
# What `make run` runs: the 360M with n-gram lookup, the two trained drafters, and a mix of lookup and MTP.
defaults:
  - /drafter@also.mix: mix-360m
  - /drafter@also.mtp: mtp
  - /drafter@also.dflash2: dflash2
  - override /target: smollm2-360m
  - override /drafter: ngram

data:
  limit: 15
max_tokens: 64
