specdec serve target=smollm2-360m drafter=mtp port=8000
specdec serve drafter=ngram output_dir=served
specdec report runs=served
specdec run --compare target=smollm2-360m drafter=mtp load.rate=0.1,0.4,1.6 output_dir=load
specdec report runs=load
