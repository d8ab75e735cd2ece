# @package _global_
# The two trained drafters on the 360M, for the paper.
defaults:
  - /drafter@also.dflash2: dflash2
  - override /target: smollm2-360m
  - override /drafter: mtp
