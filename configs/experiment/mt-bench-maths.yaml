# @package _global_
# Spec-Bench's MT-Bench and maths prompts. Give its question.jsonl as data.path.
data:
  categories:
    [writing, roleplay, reasoning, math, coding, extraction, stem, humanities, math_reasoning]
  limit: 40
