_target_: drafters.DSparkDrafter
path: null
weights: stored
draft_vocab: null
text_vocab: null
recipe: {}
