# Every option is described in docs/configuration.md.
defaults:
  - _self_
  - target: smollm2-1.7b
  - drafter: model
  - gate: cost
  - accept: match
  - data: null
  - experiment: null

target:
  kernels: auto
  threads: null
  adapter: null
  kv_bits: null
  calibration: null # the model writes its own text
  exact: false
  rows: null # any
  mtp_head: null

prompt: null
image: null # a file or a list of them, for `prompt`
data:
  path: null # the built-in prompts
  limit: null
  categories: null
  seed: 0
  name: null # of a data set on the hub
  subset: null
  split: null
  column: null
  encoding: null # detected
  template: null
  ignore: [] # fields to leave out
  skip_unusable: false
  tasks: {}
chat:
  template_kwargs: {} # variables for the chat template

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
grammar:
  json_schema: null # a file
  regex: null

train: # described in docs/training.md
  init: null # from scratch
  loss: kl
  answers: null # <output_dir>/answers
  tokens: null
  taps: []
  held_out: 96
  vocabulary: 8192
  epochs: 2.0
  batch_tokens: 2048
  learning_rate: 0.005
  weight_decay: 0.2
  temperature: 1.0
  byte_products: true
  weights: bf16
  width: 4
  evaluations: 4
  checkpoint_seconds: 120.0

host: 127.0.0.1 # these are described in docs/serving.md
port: 8000
serve:
  keep_text: false
  allow_no_key: false
  queue: 256
  cache_bytes: null # half of the machine's memory
  prefix_bytes: 1073741824
  grace_seconds: 10.0
load:
  rate: null # every prompt is there from the start

recommend:
  seconds: 300.0
export:
  format: speculators # for a drafter, or ncnn for a target
quantize:
  rotate: false

also: {} # further drafters to time against the same plain decoding
explain: 32 # outputs whose rejections a run looks into, once all is timed
costs: null # the cached table
foreign_costs: false # lets a live run use a table from another machine or model
trace: null # the folder that `replay` reads
output_dir: null # outputs/<date and time>
repeat: 0 # only tells apart the jobs of a sweep that are otherwise the same
skip_finished: null # in a sweep

logger: null # or wandb
wandb:
  project: null # WANDB_PROJECT, or specdec
  entity: null
  group: null # the sweep's folder
  mode: null # WANDB_MODE, or online if you are logged in

runs: null # the folder that `report` reads
baseline: null # plain decoding
report:
  seen: null
  split: false
