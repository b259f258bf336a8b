# Train a diffusion model by NVIDIA's recipe, into output_dir/diffusion. The same command resumes a stopped run.
#   python -m monai.bundle run --config_file configs/train_diffusion.yaml --cache_dir cache --output_dir run

cache_dir: null
output_dir: null
diffusion_weights: null  # to fine-tune: a name such as rflow-ct, a saved model's folder, or a file in NVIDIA's layout
scale_factor: null  # by default that of diffusion_weights, or 1 / std of the latents

# Only without a cache_dir: scans to encode on the fly. The keys are those of encode.yaml.
dataset_dir: null
datalist: null
modality: null
weights: null
flips: []
spacing: null  # resample to this voxel size in mm
grid: pad  # or maisi, for the resize that NVIDIA uses
intensity_range: null  # the two values that become 0 and 1, in place of the modality's rule
pad_to: 32  # sizes are padded to a multiple of this
max_voxels: 8589934592  # 2048 x 2048 x 2048; larger scans are refused

preprocessing:
  _target_: monai_ext.data.Preprocessing
  spacing: "@spacing"
  grid: "@grid"
  intensity_range: "@intensity_range"
  pad_to: "@pad_to"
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
label_dropout: null  # so that the model can be guided: by default 0.1, or the one that a resumed run had
loss:
  _target_: torch.nn.L1Loss

# The loop
max_steps: 100000
learning_rate: 1.0e-5
warmup_steps: 0
lr_decay: null  # the power with which the rate falls to 0: by default 2, or the one that a resumed run had
lr_schedule: null  # a factor on the rate in place of that decay, such as "$lambda step: 0.5 ** (step / 20000)"
batch_size: 1  # on each replica
accumulation_steps: 1
checkpoint_every: null  # steps between validations and checkpoints: 1000, or a quarter of a shorter run
num_workers: 4
seed: 0
optimizer:
  _target_: torch.optim.Adam
  _mode_: callable
handlers: []  # MONAI or ignite handlers for the trainer
val_handlers: []  # and for the evaluator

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

# How the networks run. All but the checkpointing, the precision and the device concern only encoding on the fly.
gradient_checkpointing: false
num_splits: 1
dim_split: null  # by default the longest axis
ranks_per_volume: null
max_memory: null
scratch_dir: null
precision: auto  # float16 on CUDA and float32 elsewhere; a resumed run keeps the one that it had
device: null
compile: false
window: null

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

# The job runs the trainer. The objects below take their settings from these arguments.
job:
  _target_: "$lambda **settings: @trainer.run()"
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

# The objects. Handlers and overlays can refer to them, and an overlay can change or replace them.
latents:
  _target_: monai_ext.workflows.TrainingLatents
  cache_dir: "@job::cache_dir"
  inputs: "@job::inputs"
  weights: "@job::weights"
  modality: "@job::modality"
  dataset_dir: "@job::dataset_dir"
  preprocessing: "@job::preprocessing"
  flips: "@job::flips"
  output_dir: "@job::output_dir"
  runtime: "@job::runtime"
diffusion_model:  # the denoiser with its scheduler and scale factor
  _target_: monai_ext.workflows.build_diffusion_model
  latents: "@latents"
  denoiser: "@job::denoiser"
  diffusion_weights: "@job::diffusion_weights"
  scheduler: "@job::scheduler"
  scale_factor: "@job::scale_factor"
  quick_start: "@job::quick_start"
  seed: "$@job::loop.seed"
network: "$@diffusion_model.denoiser"  # To change it, edit `denoiser`.
network_optimizer:
  _target_: "$lambda params, **options: @job::loop.optimizer(params, **options)"
  params: "$@network.parameters()"
  lr: "$@job::loop.learning_rate"

dataset:  # a LatentDataset or an OnTheFlyDataset, whose latents are unscaled
  _target_: "$@latents.dataset"
  section: training
  transform: null
val_dataset:
  _target_: "$@latents.dataset"
  section: validation
  transform: null
dataloader:
  _target_: monai_ext.training.ResumableLoader
  dataset: "@dataset"
  batch_size: "$@job::loop.batch_size"
  num_workers: "$@job::loop.num_workers if @job::cache_dir else 0"
  seed: "$@job::loop.seed"
evaluator:
  _target_: monai_ext.training.LossEvaluator
  dataset: "@val_dataset"
  val_handlers: "@val_handlers"

trainer:
  _target_: monai_ext.training.DiffusionTrainer
  model: "@diffusion_model"
  optimizer: "@network_optimizer"
  loss: "@job::loss"
  label_dropout: "@label_dropout"
  lr_decay: "@lr_decay"
  scale_factor: "@job::scale_factor"
  decode: "$@latents.decode"
  train_data_loader: "@dataloader"
  evaluator: "@evaluator"
  train_handlers: "$[*@job::loop.handlers, *(@handlers or [])]"
  output_dir: "@job::output_dir"
  runtime: "@job::runtime"
  gradient_checkpointing: "@job::gradient_checkpointing"
  max_steps: "$@job::loop.max_steps"
  warmup_steps: "$@job::loop.warmup_steps"
  lr_schedule: "$@job::loop.lr_schedule"
  accumulation_steps: "$@job::loop.accumulation_steps"
  checkpoint_every: "$@job::loop.checkpoint_every"
  seed: "$@job::loop.seed"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [[cache_dir, dataset_dir, datalist], output_dir]
- _target_: torch.manual_seed  # for a network of your own
  seed: "$@loop.seed"
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
