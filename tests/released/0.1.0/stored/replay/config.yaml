target:
  path: HuggingFaceTB/SmolLM2-1.7B-Instruct
  weights: q4
  kernels: auto
  threads: null
  adapter: null
  kv_bits: null
  small_model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  _target_: drafters.ModelDrafter
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  weights: q8
gate:
  _target_: specdec.CostGate
  width: 8
accept:
  rule: match
data:
  path: null
  limit: null
  categories: []
  seed: 0
  name: null
  subset: null
  split: null
  column: null
  template: null
  tasks: {}
sampling:
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
max_tokens: 128
seed: 0
batch_size: 1
prompt: null
stop: []
also: {}
costs: written.yaml
foreign_costs: false
trace: stored/trace
repeat: 0
output_dir: null
