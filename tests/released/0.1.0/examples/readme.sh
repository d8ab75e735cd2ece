specdec generate experiment=headline prompt="Why is the sky blue?"
specdec run -m target=smollm2-360m drafter=ngram,mtp data.limit=5 output_dir=sweep
specdec report runs=sweep
