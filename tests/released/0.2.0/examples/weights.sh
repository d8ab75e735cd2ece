specdec run --compare target=smollm2-360m drafter=ngram target.weights=q8,q6 data.limit=4
specdec generate target=smollm2-360m target.weights=q4-calibrated drafter=ngram prompt=Hi
specdec quantize target=smollm2-360m target.weights=q4 quantize.rotate=true output_dir=360m-rotated
specdec generate target.path=360m-rotated drafter=mtp drafter.path=smollm2-360m-mtp prompt=Hi
