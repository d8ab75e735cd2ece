# MBPP (Austin et al., 2021), in its sanitized subset.
name: google-research-datasets/mbpp
subset: sanitized
split: test
tasks:
  MBPP: [""]
