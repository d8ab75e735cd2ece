specdec check target=smollm2-360m output_dir=check
specdec run target=smollm2-360m drafter=mtp target.exact=true
