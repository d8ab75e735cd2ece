# Choose another part with drafter@drafter.parts.second=model. Also takes drafter.enough.
defaults:
  - /drafter@parts.first: ngram
  - /drafter@parts.second: mtp
  - _self_

_target_: drafters.MixDrafter
