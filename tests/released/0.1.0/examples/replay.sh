specdec trace target=smollm2-360m drafter=mtp data.limit=8 output_dir=mtp-trace
specdec replay -m trace=mtp-trace gate=cost,reference,heuristic costs=null,m1-max,1-or-64 output_dir=replays
specdec report runs=replays
