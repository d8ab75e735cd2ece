path: google/gemma-4-E2B-it
weights: q4-calibrated
small_model: null
