# Train the autoencoder by NVIDIA's recipe, into output_dir/autoencoder. The same command resumes a stopped run.
#   python -m monai.bundle run --config_file configs/train.yaml --datalist scans.json --output_dir run

# A folder of scans, or a datalist. With both, the relative paths in the datalist start from the folder.
dataset_dir: null
datalist: null
modality: null  # for scans whose datalist entry names none
output_dir: null
weights: null  # to fine-tune: a name, a folder or a weights file. It then takes the place of `autoencoder`.

# `_mode_: callable` puts off building a network until the seed is set.
autoencoder:
  _target_: monai_ext.networks.AutoencoderKlMaisi
  _mode_: callable
  spatial_dims: 3
  in_channels: 1
  out_channels: 1
  latent_channels: 4
  num_channels: [64, 128, 256]
  num_res_blocks: [2, 2, 2]
  attention_levels: [false, false, false]
  norm_num_groups: 32
quick_start: false  # initial weights for a training of a few hundred steps

# The losses. One of weight 0 is not built, and needs no package.
kl_weight: 1.0e-7
perceptual_weight: 0.3
adversarial_weight: 0.1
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
patch_size: 64
validation_size: 128  # the box in the middle of each validation scan
scans_in_memory: 0  # the others are read for every patch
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
- {_target_: monai.transforms.RandAdjustContrast, prob: 0.3, gamma: [0.5, 2.0]}
- {_target_: monai.transforms.RandHistogramShift, prob: 0.05}

spacing: null  # resample to this voxel size in mm
grid: pad  # or maisi, for the resize that NVIDIA uses
max_voxels: 8589934592  # 2048 x 2048 x 2048; larger scans are refused

preprocessing:
  _target_: monai_ext.data.Preprocessing
  spacing: "@spacing"
  grid: "@grid"
  max_voxels: "@max_voxels"

# The loop
max_steps: 100000
learning_rate: 1.0e-4
warmup_steps: 1000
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

# How the network runs. None of these changes the results, except the precision.
gradient_checkpointing: false
num_splits: 1
ranks_per_volume: null
precision: float32
device: null

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "@num_splits"
  ranks_per_volume: "@ranks_per_volume"
  precision: "@precision"
  device: "@device"

job:
  _target_: monai_ext.workflows.train
  _mode_: callable
  inputs: "$@datalist or @dataset_dir"
  dataset_dir: "@dataset_dir"
  modality: "@modality"
  output_dir: "@output_dir"
  weights: "@weights"
  autoencoder: "@autoencoder"
  quick_start: "@quick_start"
  losses: "@losses"
  patch_size: "@patch_size"
  validation_size: "@validation_size"
  scans_in_memory: "@scans_in_memory"
  augmentation: "@augmentation"
  mr_augmentation: "@mr_augmentation"
  preprocessing: "@preprocessing"
  loop: "@loop"
  gradient_checkpointing: "@gradient_checkpointing"
  runtime: "@runtime"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [[dataset_dir, datalist], output_dir]
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
