specdec run target=smollm2-360m drafter._target_=echo.EchoDrafter +drafter@also.ngram=ngram data.limit=10 output_dir=echo-run
specdec report runs=echo-run
