_target_: drafters.Eagle3Drafter
path: null
weights: stored
draft_vocab: null
text_vocab: null
recipe: {}
