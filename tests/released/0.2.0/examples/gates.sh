specdec run --compare target=smollm2-135m drafter=ngram gate=cost,fixed data.limit=4
specdec run target=smollm2-135m drafter=ngram data.limit=3 accept._target_=top.TopThree
