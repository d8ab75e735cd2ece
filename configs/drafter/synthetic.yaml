_target_: drafters.SyntheticDrafter
acceptance: null # 0.8, or 1 if wrong_from is set
wrong_from: null
