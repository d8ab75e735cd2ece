# @package _global_
# A sweep of acceptance rules across temperatures, at a fixed depth. Run it with -m.
defaults:
  - override /target: smollm2-360m
  - override /drafter: mtp
  - override /gate: fixed

data:
  limit: 12
max_tokens: 80
hydra:
  sweeper:
    params:
      sampling.temperature: 0.5,1.0
      accept: match,ratio,block,typical
