specdec generate target=smolvlm-256m drafter=ngram image=cat.jpg prompt="What is in this picture?"
