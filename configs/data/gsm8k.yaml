# GSM8K (Cobbe et al., 2021).
name: openai/gsm8k
subset: main
split: test
tasks:
  GSM8K: [""]
