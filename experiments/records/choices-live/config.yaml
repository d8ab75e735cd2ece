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
  path: tuning.jsonl
  limit: 15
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
max_tokens: 96
seed: 0
batch_size: 1
prompt: null
stop: []
also:
  q6:
    parts:
      first:
        _target_: drafters.NgramDrafter
        min_n: 2
        max_n: 4
      second:
        _target_: drafters.ModelDrafter
        path: HuggingFaceTB/SmolLM2-135M-Instruct
        weights: q6
        prompt_tokens: 192
    _target_: drafters.MixDrafter
    enough: 0.55
  q4:
    parts:
      first:
        _target_: drafters.NgramDrafter
        min_n: 2
        max_n: 4
      second:
        _target_: drafters.ModelDrafter
        path: HuggingFaceTB/SmolLM2-135M-Instruct
        weights: q4
        prompt_tokens: 96
    _target_: drafters.MixDrafter
    enough: 0.5
  q6-head:
    parts:
      first:
        _target_: drafters.NgramDrafter
        min_n: 2
        max_n: 4
      second:
        _target_: drafters.ModelDrafter
        path: HuggingFaceTB/SmolLM2-135M-Instruct
        weights: q4+embed_tokens:q6
        prompt_tokens: 96
    _target_: drafters.MixDrafter
    enough: 0.5
costs: null
foreign_costs: false
trace: null
repeat: 0
output_dir: null
