specdec generate target=smollm2-135m drafter=ngram prompt=Hi \
  target.weights=trellis3+down_proj:trellis4+layers.0:q8
specdec quantize target=smollm2-135m target.weights=lut4 output_dir=135m-lut4
specdec generate target.path=135m-lut4 drafter=ngram prompt=Hi
