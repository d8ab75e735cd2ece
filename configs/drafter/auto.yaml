# The first of target.drafters that fits takes this config's place.
# Setting any of these options chooses drafter=model instead.
defaults:
  - model
  - _self_

auto: true
