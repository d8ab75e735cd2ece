prompt: null
image: null
target:
  path: HuggingFaceTB/SmolLM2-1.7B-Instruct
  revision: 31b70e2e869a7173562077fd711b654946d38674
  weights: q4-calibrated
  kernels: auto
  threads: null
  adapter: null
  kv_bits: null
  calibration: null
  exact: false
  rows: null
  mtp_head: null
  small_model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  parts:
    first:
      _target_: drafters.NgramDrafter
      min_n: 2
      max_n: 4
    second:
      _target_: drafters.ModelDrafter
      path: HuggingFaceTB/SmolLM2-135M-Instruct
      weights: q4-calibrated+embed_tokens:q8
      adapted: true
      prompt_tokens: 128
      copies: true
      guesses: 3
      use_taps: true
      draft_vocab: null
      text_vocab: null
      recipe: {}
  _target_: drafters.MixDrafter
  enough: 0.7
  calibration:
  - 0.429
  - 0.95
  - -0.814
  - 0.49
  - 1.165
  - -1.095
  - -0.182
also: {}
gate:
  _target_: specdec.CostGate
  width: 8
  nodes: 31
  beam: 1
  memory: 64
accept:
  rule: match
costs: null
foreign_costs: false
data:
  path: test.jsonl
  limit: 12
  categories:
  - maths
  - code
  seed: 0
  name: null
  subset: null
  split: null
  column: null
  encoding: null
  template: null
  ignore: []
  skip_unusable: false
  tasks: {}
max_tokens: 128
batch_size: 1
seed: 0
stop: []
sampling:
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
  presence_penalty: 0.0
  frequency_penalty: 0.0
chat:
  template_kwargs: {}
grammar:
  json_schema: null
  regex: null
load:
  rate: null
name: null
trace: null
repeat: 0
output_dir: null
