roofline:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct # or a folder, or the config itself
  bandwidth_gb_s: 400
  tflops: 10
  bits: 4.5
