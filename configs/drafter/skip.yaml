_target_: drafters.SkipDrafter
share: 0.2
layers: null # to leave out, in place of a share
