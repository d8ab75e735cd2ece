# Spec-Bench (Xia et al., 2024) is not published on the hub. Give its question.jsonl as data.path.
tasks:
  MT-Bench: [writing, roleplay, reasoning, math, coding, extraction, stem, humanities]
  Translation: [translation]
  Summary: [summarization]
  QA: [qa]
  Maths: [math_reasoning]
  RAG: [rag]
