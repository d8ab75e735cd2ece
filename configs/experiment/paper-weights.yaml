# @package _global_
# A sweep of weight formats, with MTP drafting. Run it with -m.
defaults:
  - override /target: smollm2-360m
  - override /drafter: mtp

data:
  limit: 6
max_tokens: 64
hydra:
  sweeper:
    params:
      target.weights: q8,int8,q6,lut6,q4,lut4,q3,trellis3
