note: >-
  Hardware that runs only 1 row or 64, as Core ML exports do. The ratio is an illustration, and was
  not measured.
buckets: true
relative: true
verify_ms: {1: 1, 64: 1.5}
