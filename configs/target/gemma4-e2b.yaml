path: google/gemma-4-E2B-it
weights: q4
small_model: null
