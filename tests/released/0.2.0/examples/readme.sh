specdec recommend target=smollm2-360m
