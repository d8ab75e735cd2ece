# Also takes drafter.prompt_tokens (all).
_target_: drafters.ModelDrafter
path: ${target.small_model}
weights: q8
