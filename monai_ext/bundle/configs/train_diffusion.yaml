# Train a diffusion model by NVIDIA's recipe, into output_dir/diffusion. The same command resumes a stopped run.
#   python -m monai.bundle run --config_file configs/train_diffusion.yaml --cache_dir cache --output_dir run
_training: diffusion  # the declared settings that check_keys holds the values against

cache_dir: null
output_dir: null
diffusion_weights: null  # to fine-tune: a name such as rflow-ct, a saved model's folder, or a file in NVIDIA's layout
weights: null  # the autoencoder, which decodes the pictures; by default the one in output_dir
scale_factor: null  # by default that of diffusion_weights, or 1 / std of the latents

# Only without a cache_dir: scans that `weights` encode on the fly. The keys are those of encode.yaml.
dataset_dir: null  # a folder of scans, or where a datalist's relative paths start
datalist: null  # a list of scans, with their modalities and sections
modality: null  # for scans whose datalist entry names none
flips: []  # further, mirrored views of each scan, such as x
# Where these are null, they follow the cache, the resumed run or the autoencoder.
spacing: null  # resample to this voxel size in mm, or native
grid: null  # pad, or maisi for the resize that NVIDIA uses
intensity_range: null  # the two values that become 0 and 1, in place of the modality's rule
pad_to: null  # sizes are padded to a multiple of this
max_voxels: 8589934592  # 2048 x 2048 x 2048; larger scans are refused

preprocessing:
  _target_: monai_ext.data.Preprocessing
  spacing: "@spacing"
  grid: "@grid"
  intensity_range: "@intensity_range"
  pad_to: "@pad_to"
  max_voxels: "@max_voxels"

conditions: null  # datalist fields to learn from, each as a number, category or embedding, such as {age: number}
given_contrasts: null  # how many of each scan's first contrasts are given; by default as in diffusion_weights, or 0
with_labels: null  # learn the label maps too; null follows diffusion_weights or a resumed run
levels: null  # those of the denoiser of the overlay `small`; by default they are planned
body_region: null  # condition on each entry's top_region_index and bottom_region_index; null follows diffusion_weights
# Further arguments of DiffusionModelUNetMaisi are obeyed, or refused if `diffusion_weights` contradict them.
denoiser:
  _target_: monai_ext.workflows.from_preset
  preset: maisi_denoiser
  include_top_region_index_input: "@body_region"
  include_bottom_region_index_input: "@body_region"
quick_start: false  # initial weights for a training of a few hundred steps
scheduler: null  # rflow, ddpm, rflow_small or a `_mode_: callable` block; by default diffusion_weights', or rflow
label_dropout: null  # so that the model can be guided: by default 0.1, or the one that a resumed run had
loss:
  _target_: torch.nn.L1Loss

# The loop
max_steps: 100000  # the optimiser steps of the whole run
learning_rate: 1.0e-5  # the rate after the warm-up
warmup_steps: 0  # the steps over which the rate rises linearly
lr_decay: null  # the power with which the rate falls to 0: by default 2, or the one that a resumed run had
lr_schedule: null  # a factor on the rate in place of that decay, such as "$lambda step: 0.5 ** (step / 20000)"
ema_decay: null  # such as 0.999, to validate and save an average of the weights; a resumed run keeps its own
batch_size: "$@plan.batch_size"  # on each replica
accumulation_steps: 1  # the batches whose gradients are averaged for one step
checkpoint_every: null  # steps between validations and checkpoints: 1000, or a quarter of a shorter run
num_workers: 4  # the processes that load batches
seed: 0  # decides the initial weights, the order, the augmentation and the noise
optimizer:
  _target_: torch.optim.Adam
  _mode_: callable
handlers: []  # MONAI or ignite handlers for the trainer
val_handlers: []  # and for the evaluator

# How the networks run. All but the checkpointing, the precision and the device concern only encoding on the fly.
gradient_checkpointing: false  # recompute each block in the backward pass, to save memory
num_splits: 1  # split each volume into this many slabs
dim_split: null  # by default the longest axis
ranks_per_volume: null  # how many of torchrun's processes share a volume
max_memory: null  # what the autoencoder may take, such as 8GB
scratch_dir: null  # where activations go if nothing else fits
precision: auto  # float16 on CUDA and float32 elsewhere; a resumed run keeps the one that it had
device: null  # such as cpu or cuda:1; by default a GPU if there is one
compile: false  # compile the autoencoder
window: null  # run the autoencoder in overlapping windows, which changes the result

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "$1 if @cache_dir else @num_splits"
  ranks_per_volume: "$None if @cache_dir else @ranks_per_volume"
  max_memory: "@max_memory"
  scratch_dir: "@scratch_dir"
  dim_split: "@dim_split"
  precision: "@precision"
  device: "@device"
  compile: "@compile"
  window: "@window"

# The objects. Handlers and overlays can refer to them, and an overlay can change or replace them.
latents:
  _target_: monai_ext.workflows.TrainingLatents
  cache_dir: "@cache_dir"
  inputs: "$@datalist or @dataset_dir"
  weights: "@weights"
  modality: "@modality"
  dataset_dir: "@dataset_dir"
  preprocessing: "@preprocessing"
  flips: "@flips"
  diffusion_weights: "@diffusion_weights"
  output_dir: "@output_dir"
  runtime: "@runtime"
_plans_networks: false  # The overlay `small` takes much more from the plan than this file does.
plan:
  _target_: monai_ext.workflows.plan_diffusion
  shapes: "$@latents.dataset('training').shapes"
  diffusion_weights: "@diffusion_weights"
  output_dir: "@output_dir"
  runtime: "@runtime"
  small: "@_plans_networks"
  levels: "@levels"
diffusion_model:  # the denoiser with its scheduler and scale factor
  _target_: monai_ext.workflows.build_diffusion_model
  latents: "@latents"
  denoiser: "@denoiser"
  diffusion_weights: "@diffusion_weights"
  scheduler: "@scheduler"
  scale_factor: "@scale_factor"
  quick_start: "@quick_start"
  conditions: "$@conditions or {}"
  given_contrasts: "@given_contrasts"
  with_labels: "@with_labels"
  seed: "@seed"
network: "$@diffusion_model.denoiser"  # To change it, edit `denoiser`.
network_optimizer:
  _target_: monai_ext.training.build_optimizer
  definition: "@optimizer"
  params: "$@network.parameters()"
  lr: "@learning_rate"

load_label:
  _target_: monai_ext.data.LoadAlignedLabeld
  _disabled_: "$not @diffusion_model.label_codes"
dataset:  # a LatentDataset or an OnTheFlyDataset, whose latents are unscaled
  _target_: "$@latents.dataset"
  section: training
  transform: "@load_label"
val_dataset:
  _target_: "$@latents.dataset"
  section: validation
  transform: "@load_label"
dataloader:
  _target_: monai_ext.training.ResumableLoader
  dataset: "@dataset"
  batch_size: "@batch_size"
  num_workers: "@num_workers"
  seed: "@seed"
evaluator:
  _target_: monai_ext.training.LossEvaluator
  dataset: "@val_dataset"
  val_handlers: "@val_handlers"

trainer:
  _target_: monai_ext.training.DiffusionTrainer
  model: "@diffusion_model"
  optimizer: "@network_optimizer"
  loss: "@loss"
  label_dropout: "@label_dropout"
  lr_decay: "@lr_decay"
  ema_decay: "@ema_decay"
  scale_factor: "@scale_factor"
  decode: "$@latents.decode"
  train_data_loader: "@dataloader"
  evaluator: "@evaluator"
  train_handlers: "@handlers"
  output_dir: "@output_dir"
  runtime: "@runtime"
  gradient_checkpointing: "@gradient_checkpointing"
  plan: "@plan"
  max_steps: "@max_steps"
  warmup_steps: "@warmup_steps"
  lr_schedule: "@lr_schedule"
  accumulation_steps: "@accumulation_steps"
  checkpoint_every: "@checkpoint_every"
  seed: "@seed"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [[cache_dir, dataset_dir, datalist], output_dir]
- _target_: monai_ext.training.batches.set_seed  # for a network of your own
  seed: "@seed"
run:
- _target_: monai_ext.workflows.run_job
  job: "$@trainer.run"
