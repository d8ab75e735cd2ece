path: google/gemma-4-E2B-it
weights: q4-calibrated
small_model: null
shape: [1536, 35, 262144]
drafters:
  - drafter=assistant drafter.path=google/gemma-4-E2B-it-assistant
