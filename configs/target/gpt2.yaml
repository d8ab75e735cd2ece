path: openai-community/gpt2
weights: stored
small_model: distilbert/distilgpt2
