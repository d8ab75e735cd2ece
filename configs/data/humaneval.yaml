# HumanEval (Chen et al., 2021). Its prompts are bare code, so a chat model gets a request too.
name: openai/openai_humaneval
split: test
template: "Complete this Python function.\n\n```python\n{prompt}```"
tasks:
  HumanEval: [""]
