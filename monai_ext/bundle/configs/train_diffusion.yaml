# Train a diffusion model by NVIDIA's recipe, into output_dir/diffusion. The same command resumes a stopped run.
#   python -m monai.bundle run --config_file configs/train_diffusion.yaml --cache_dir cache --output_dir run

cache_dir: null
output_dir: null
diffusion_weights: null  # to fine-tune: a folder that this config wrote, or a file in NVIDIA's layout
scale_factor: null  # by default that of diffusion_weights, or 1 / std of the latents

# Only without a cache_dir: scans to encode on the fly. The keys are those of encode.yaml.
dataset_dir: null
datalist: null
modality: null
weights: null
flips: []
spacing: null  # resample to this voxel size in mm
grid: pad  # or maisi, for the resize that NVIDIA uses
max_voxels: 8589934592  # 2048 x 2048 x 2048; larger scans are refused

preprocessing:
  _target_: monai_ext.data.Preprocessing
  spacing: "@spacing"
  grid: "@grid"
  max_voxels: "@max_voxels"

body_region: false  # condition on each datalist entry's top_region_index and bottom_region_index
# `_mode_: callable` puts off building the network, and lets its arguments be saved with it.
denoiser:
  _target_: monai.apps.generation.maisi.networks.diffusion_model_unet_maisi.DiffusionModelUNetMaisi
  _mode_: callable
  spatial_dims: 3
  in_channels: 4
  out_channels: 4
  num_channels: [64, 128, 256, 512]
  num_res_blocks: 2
  attention_levels: [false, false, true, true]
  num_head_channels: [0, 0, 32, 32]
  resblock_updown: true
  include_fc: true
  num_class_embeds: 128
  include_spacing_input: true
  include_top_region_index_input: "@body_region"
  include_bottom_region_index_input: "@body_region"
quick_start: false  # initial weights for a training of a few hundred steps
scheduler: null  # rflow, ddpm, or a component with `_mode_: callable`. By default that of diffusion_weights, or rflow.
loss:
  _target_: torch.nn.L1Loss

# The loop
max_steps: 100000
learning_rate: 1.0e-5
warmup_steps: 0
lr_schedule: null  # a factor on the learning rate, such as "$lambda step: (1 - step / @max_steps) ** 2"
batch_size: 1  # on each replica
accumulation_steps: 1
checkpoint_every: null  # steps between validations and checkpoints: 1000, or a quarter of a shorter run
num_workers: 4
seed: 0
optimizer:
  _target_: torch.optim.Adam
  _mode_: callable
handlers: []  # MONAI or ignite handlers of your own

loop:
  _target_: monai_ext.workflows.TrainingLoop
  max_steps: "@max_steps"
  learning_rate: "@learning_rate"
  warmup_steps: "@warmup_steps"
  lr_schedule: "@lr_schedule"
  batch_size: "@batch_size"
  accumulation_steps: "@accumulation_steps"
  checkpoint_every: "@checkpoint_every"
  num_workers: "@num_workers"
  seed: "@seed"
  optimizer: "@optimizer"
  handlers: "@handlers"

# How the networks run. All but the checkpointing, the precision and the device concern only encoding on the fly.
gradient_checkpointing: false
num_splits: 1
ranks_per_volume: null
max_memory: null
scratch_dir: null
precision: float32
device: null
compile: false

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "$1 if @cache_dir else @num_splits"
  ranks_per_volume: "$None if @cache_dir else @ranks_per_volume"
  max_memory: "@max_memory"
  scratch_dir: "@scratch_dir"
  precision: "@precision"
  device: "@device"
  compile: "@compile"

job:
  _target_: monai_ext.workflows.train_diffusion
  _mode_: callable
  cache_dir: "@cache_dir"
  output_dir: "@output_dir"
  diffusion_weights: "@diffusion_weights"
  scale_factor: "@scale_factor"
  inputs: "$@datalist or @dataset_dir"
  dataset_dir: "@dataset_dir"
  modality: "@modality"
  weights: "@weights"
  flips: "@flips"
  preprocessing: "@preprocessing"
  denoiser: "@denoiser"
  quick_start: "@quick_start"
  scheduler: "@scheduler"
  loss: "@loss"
  loop: "@loop"
  gradient_checkpointing: "@gradient_checkpointing"
  runtime: "@runtime"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [[cache_dir, dataset_dir, datalist], output_dir]
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
