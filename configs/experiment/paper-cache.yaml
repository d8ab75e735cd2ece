# @package _global_
# A sweep of the cache's bits, with MTP drafting. Run it with -m, on a long prompt.
defaults:
  - override /target: smollm2-360m
  - override /drafter: mtp

max_tokens: 128
hydra:
  sweeper:
    params:
      target.kv_bits: null,8,4
