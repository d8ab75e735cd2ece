question = {"role": "user", "content": "Name a river."}
begun = specdec.generate(
    target, [question, {"role": "assistant", "content": "I choose the"}], max_tokens=8
)
print(target.tokenizer.decode(begun.prompt_tokens))
