specdec report runs=experiments/records/drafters output_dir=report
specdec report runs=experiments/records/drafters baseline=mtp output_dir=against-mtp
