# Train the autoencoder by NVIDIA's recipe, into output_dir/autoencoder. The same command resumes a stopped run.
#   monai-ext train autoencoder scans.json --output run
#   python -m monai.bundle run --config_file configs/train.yaml --datalist scans.json --output_dir run
_training: autoencoder  # the declared settings that check_keys holds the values against

dataset_dir: null  # a folder of scans, or where a datalist's relative paths start
datalist: null  # a list of scans, with their modalities and sections
modality: null  # for scans whose datalist entry names none
output_dir: null
weights: null  # to fine-tune: a name, a folder or a weights file. Their architecture takes the preset's place.

# Further arguments of AutoencoderKlMaisi, such as `in_channels: 2`, are obeyed, or refused if `weights` contradict them.
autoencoder:
  _target_: monai_ext.workflows.from_preset
  preset: maisi_autoencoder
quick_start: false  # initial weights for a training of a few hundred steps

# The losses. One of weight 0 is not built, and needs no package: `_mode_: callable` puts off building it.
kl_weight: 1.0e-7  # the weight of the divergence from a standard normal
_is_small: "$getattr(@autoencoder, 'is_small', False)"  # A small preset learns too briefly to gain from the next two.
perceptual_weight: "$0 if @_is_small else 0.3"  # needs the packages lpips and torchvision unless it is 0
adversarial_weight: "$0 if @_is_small else 0.1"  # the weight of the loss that the discriminator gives
adversarial_start: "@warmup_steps"  # until then, only the discriminator learns from the adversarial loss
reconstruction_loss:
  _target_: torch.nn.L1Loss
perceptual_loss:
  _target_: monai.losses.PerceptualLoss
  _mode_: callable
  spatial_dims: 3
  network_type: squeeze
  fake_3d_ratio: 0.2
adversarial_loss:
  _target_: monai.losses.PatchAdversarialLoss
  criterion: least_squares
discriminator:
  _target_: monai.networks.nets.PatchDiscriminator
  _mode_: callable
  spatial_dims: 3
  in_channels: 1
  channels: 32
  num_layers_d: 3
  norm: INSTANCE

losses:
  _target_: monai_ext.workflows.AutoencoderLosses
  reconstruction: "@reconstruction_loss"
  kl_weight: "@kl_weight"
  perceptual: "@perceptual_loss"
  perceptual_weight: "@perceptual_weight"
  adversarial: "@adversarial_loss"
  adversarial_weight: "@adversarial_weight"
  adversarial_start: "@adversarial_start"
  discriminator: "@discriminator"

# The patches. NVIDIA trains at 64 and then at 128: run again with --patch_size 128 and a higher max_steps.
patch_size: 64  # in voxels: one number or three
validation_size: 128  # the box in the middle of each validation scan
preprocessed_dir: "$str(@output_dir) + '/preprocessed'"  # keeps each scan at 4 bytes a voxel; null keeps none
scans_in_memory: 0  # how many scans are kept in memory instead
quarter_turns: "$0.5 if numpy.ptp(@patch_size) == 0 else 0.0"  # their probability; only a cube keeps its shape
augmentation:
- {_target_: monai.transforms.RandFlip, prob: 0.5, spatial_axis: 0}
- {_target_: monai.transforms.RandFlip, prob: 0.5, spatial_axis: 1}
- {_target_: monai.transforms.RandFlip, prob: 0.5, spatial_axis: 2}
- {_target_: monai.transforms.RandRotate90, prob: "@quarter_turns", spatial_axes: [0, 1]}
- {_target_: monai.transforms.RandRotate90, prob: "@quarter_turns", spatial_axes: [1, 2]}
- {_target_: monai.transforms.RandRotate90, prob: "@quarter_turns", spatial_axes: [0, 2]}
- {_target_: monai.transforms.RandAffine, prob: 0.3, rotate_range: [0.1, 0.1, 0.1], scale_range: [0.4, 0.4, 0.4]}
- {_target_: monai.transforms.RandScaleIntensity, prob: 0.3, factors: 0.1}  # times 1 ± 0.1
- {_target_: monai.transforms.RandShiftIntensity, prob: 0.3, offsets: 0.05}
mr_augmentation:
- {_target_: monai.transforms.RandBiasField, prob: 0.3, coeff_range: [0.0, 0.3]}
- {_target_: monai.transforms.RandGibbsNoise, prob: 0.3, alpha: [0.5, 1.0]}
- $torch.Tensor.contiguous  # Otherwise the last of these warns.
- {_target_: monai.transforms.RandAdjustContrast, prob: 0.3, gamma: [0.5, 2.0]}
- {_target_: monai.transforms.RandHistogramShift, prob: 0.05}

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

# The loop
max_steps: 100000  # the optimiser steps of the whole run
learning_rate: 1.0e-4  # the rate after the warm-up
warmup_steps: 1000  # the steps over which the rate rises linearly
lr_decay: null  # the power with which the rate falls to 0: by default 0, or the one that a resumed run had
lr_schedule: null  # a factor on the learning rate, such as "$lambda step: (1 - step / @max_steps) ** 2"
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

# How the network runs. None of these changes the results, except the precision.
gradient_checkpointing: false  # recompute each block in the backward pass, to save memory
num_splits: 1  # split each volume into this many slabs
dim_split: null  # by default the longest axis
ranks_per_volume: null  # how many of torchrun's processes share a volume
precision: auto  # float16 on CUDA and float32 elsewhere; a resumed run keeps the one that it had
device: null  # such as cpu or cuda:1; by default a GPU if there is one

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "@num_splits"
  ranks_per_volume: "@ranks_per_volume"
  dim_split: "@dim_split"
  precision: "@precision"
  device: "@device"

# The objects. Handlers and overlays can refer to them, and an overlay can change or replace them.
network:
  _target_: monai_ext.workflows.build_autoencoder  # It passes any further arguments on to the autoencoder.
  definition: "@autoencoder"
  weights: "@weights"
  quick_start: "@quick_start"
  seed: "@seed"
  patch_size: "@patch_size"
  runtime: "@runtime"
network_optimizer:
  _target_: monai_ext.training.build_optimizer
  definition: "@optimizer"
  params: "$@network.to(@runtime.device).parameters()"
  lr: "@learning_rate"
discriminator_network:
  _target_: "$@losses.discriminator"
  _disabled_: "$not @losses.adversarial_weight"
  _requires_: "@network"
discriminator_optimizer:
  _target_: monai_ext.training.build_optimizer
  definition: "@optimizer"
  _disabled_: "$@discriminator_network is None"
  params: "$@discriminator_network and @discriminator_network.to(@runtime.device).parameters()"
  lr: "@learning_rate"

scans:
  _target_: monai_ext.workflows.list_training_scans
  inputs: "$@datalist or @dataset_dir"
  modality: "@modality"
  dataset_dir: "@dataset_dir"
  runtime: "@runtime"
_plans_networks: false  # The overlay `small` takes much more from the plan than this file does.
plan:
  _target_: monai_ext.workflows.plan_autoencoder
  scans: "@scans"
  preprocessing: "@preprocessing"
  weights: "@weights"
  output_dir: "@output_dir"
  runtime: "@runtime"
  small: "@_plans_networks"
dataset:
  _target_: monai_ext.training.RandomPatches
  scans: "@scans"
  patch_size: "@patch_size"
  augmentation: "@augmentation"
  mr_augmentation: "@mr_augmentation"
  scans_in_memory: "@scans_in_memory"
  preprocessing: "$@plan.preprocess(@preprocessing, @scans)"
  channels: "$@network.config['in_channels']"
  preprocessed_dir: "@preprocessed_dir"
val_dataset:
  _target_: monai_ext.training.CentralPatches
  scans: "@scans"
  size: "@validation_size"
  multiple: "$@network.downsampling"
  scans_in_memory: "$max(0, @scans_in_memory - sum('training' in scan.sections for scan in @scans))"
  preprocessing: "$@plan.preprocess(@preprocessing, @scans)"
  channels: "$@network.config['in_channels']"
  preprocessed_dir: "@preprocessed_dir"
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
  _target_: monai_ext.training.AutoencoderTrainer
  _requires_: "$@losses.check_packages()"  # before any scan is read
  network: "@network"
  discriminator: "@discriminator_network"
  optimizer: "@network_optimizer"
  discriminator_optimizer: "@discriminator_optimizer"
  losses: "@losses"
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
  lr_decay: "@lr_decay"
  ema_decay: "@ema_decay"
  accumulation_steps: "@accumulation_steps"
  checkpoint_every: "@checkpoint_every"
  seed: "@seed"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [{dataloader: [dataset_dir, datalist]}, output_dir]
- _target_: monai_ext.training.batches.set_seed  # for a network of your own
  seed: "@seed"
run:
- _target_: monai_ext.workflows.run_job
  job: "$@trainer.run"
