specdec export export.format=ncnn target=smollm2-135m output_dir=135m-ncnn
specdec generate target.path=135m-ncnn drafter=ngram prompt="Why is the sky blue?"
specdec run target=smollm2-360m target.rows=[1,64] drafter=ngram data.limit=5
