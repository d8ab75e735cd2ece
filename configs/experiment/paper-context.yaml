# @package _global_
# Speed-up against context. Give data.path the prompts of experiments/paper/prompts.py.
defaults:
  - override /target: smollm2-360m
  - override /drafter: mix-360m

explain: 0
