path: openai-community/gpt2
weights: stored
small_model: distilbert/distilgpt2
shape: [768, 12, 50257]
drafters:
  - drafter=ngram
  - drafter=model drafter.path=distilbert/distilgpt2
