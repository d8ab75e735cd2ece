specdec tune target=smollm2-360m drafter=mtp
