# Choose another part with drafter@drafter.parts.second=model.
defaults:
  - /drafter@parts.first: ngram
  - /drafter@parts.second: mtp
  - _self_

_target_: drafters.MixDrafter
enough: null # every part drafts
calibration: null # each part's confidence is taken as it is
