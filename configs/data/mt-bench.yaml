# MT-Bench (Zheng et al., 2023), with both turns. Spec-Bench's question.jsonl serves as a local copy.
name: HuggingFaceH4/mt_bench_prompts
split: train
categories: [writing, roleplay, reasoning, math, coding, extraction, stem, humanities]
tasks:
  MT-Bench: [writing, roleplay, reasoning, math, coding, extraction, stem, humanities]
