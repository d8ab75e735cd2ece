specdec run -m target=smollm2-360m drafter=synthetic gate=fixed \
  gate.width=1,2,4 drafter.acceptance=0.5,0.9 data.limit=4 max_tokens=32 output_dir=depths
specdec report runs=depths
specdec run depths/0/config.yaml costs=depths/0/costs.json
specdec run -m hydra/launcher=submitit_slurm hydra.launcher.cpus_per_task=8 \
  hydra.launcher.timeout_min=120 gate=cost,reference output_dir=gates
