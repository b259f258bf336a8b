# Train the autoencoder by NVIDIA's recipe, into output_dir/autoencoder. The same command resumes a stopped run.
#   python -m monai.bundle run --config_file configs/train.yaml --datalist scans.json --output_dir run

# A folder of scans, or a datalist. With both, the relative paths in the datalist start from the folder.
dataset_dir: null
datalist: null
modality: null  # for scans whose datalist entry names none
output_dir: null
weights: null  # to fine-tune: a name, a folder or a weights file. They bring their own architecture.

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
- {_target_: monai.transforms.RandAdjustContrast, prob: 0.3, gamma: [0.5, 2.0]}
- {_target_: monai.transforms.RandHistogramShift, prob: 0.05}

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

# How the network runs. None of these changes the results, except the precision.
gradient_checkpointing: false
num_splits: 1
dim_split: null  # by default the longest axis
ranks_per_volume: null
precision: auto  # float16 on CUDA and float32 elsewhere; a resumed run keeps the one that it had
device: null

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "@num_splits"
  ranks_per_volume: "@ranks_per_volume"
  dim_split: "@dim_split"
  precision: "@precision"
  device: "@device"

# The job runs the trainer. The objects below take their settings from these arguments.
job:
  _target_: "$lambda **settings: @trainer.run()"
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

# The objects. Handlers and overlays can refer to them, and an overlay can change or replace them.
network:
  _target_: monai_ext.workflows.build_autoencoder  # It passes any further arguments on to the autoencoder.
  definition: "@job::autoencoder"
  weights: "@job::weights"
  quick_start: "@job::quick_start"
  seed: "$@job::loop.seed"
  patch_size: "@job::patch_size"
  runtime: "@job::runtime"
network_optimizer:
  _target_: "$lambda params, **options: @job::loop.optimizer(params, **options)"
  params: "$@network.to(@job::runtime.device).parameters()"
  lr: "$@job::loop.learning_rate"
discriminator_network:
  _target_: "$@job::losses.discriminator"
  _disabled_: "$not @job::losses.adversarial_weight"
  _requires_: "@network"
discriminator_optimizer:
  _target_: "$lambda params, **options: @job::loop.optimizer(params, **options)"
  _disabled_: "$@discriminator_network is None"
  params: "$@discriminator_network and @discriminator_network.to(@job::runtime.device).parameters()"
  lr: "$@job::loop.learning_rate"

scans:
  _target_: monai_ext.workflows.list_training_scans
  inputs: "@job::inputs"
  modality: "@job::modality"
  dataset_dir: "@job::dataset_dir"
  runtime: "@job::runtime"
dataset:
  _target_: monai_ext.training.RandomPatches
  scans: "@scans"
  patch_size: "@job::patch_size"
  augmentation: "@job::augmentation"
  mr_augmentation: "@job::mr_augmentation"
  scans_in_memory: "@job::scans_in_memory"
  preprocessing: "@job::preprocessing"
  channels: "$@network.config['in_channels']"
  preprocessed_dir: "@preprocessed_dir"
val_dataset:
  _target_: monai_ext.training.CentralPatches
  scans: "@scans"
  size: "@job::validation_size"
  multiple: "$@network.downsampling"
  scans_in_memory: "$max(0, @job::scans_in_memory - sum('training' in scan.sections for scan in @scans))"
  preprocessing: "@job::preprocessing"
  channels: "$@network.config['in_channels']"
  preprocessed_dir: "@preprocessed_dir"
dataloader:
  _target_: monai_ext.training.ResumableLoader
  dataset: "@dataset"
  batch_size: "$@job::loop.batch_size"
  num_workers: "$@job::loop.num_workers"
  seed: "$@job::loop.seed"
evaluator:
  _target_: monai_ext.training.LossEvaluator
  dataset: "@val_dataset"
  val_handlers: "@val_handlers"

trainer:
  _target_: monai_ext.training.AutoencoderTrainer
  network: "@network"
  discriminator: "@discriminator_network"
  optimizer: "@network_optimizer"
  discriminator_optimizer: "@discriminator_optimizer"
  losses: "@job::losses"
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
  required: [{dataloader: [dataset_dir, datalist]}, output_dir]
- _target_: torch.manual_seed  # for a network of your own
  seed: "$@loop.seed"
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
