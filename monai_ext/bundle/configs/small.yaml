# An overlay for the three training configs: networks that learn on a laptop's CPU, with nothing to download.
#   monai-ext train all scans --modality ct --output run --small
# Each config has a `plan`, which follows from the sizes of the scans and from the device.
_plans_networks: true

max_steps: "$@plan.max_steps"
learning_rate: "$@plan.learning_rate"
lr_schedule: "$@plan.lr_schedule"
lr_decay: "$None if @lr_schedule else @plan.lr_decay"
ema_decay: "$@plan.ema_decay"
warmup_steps: 10
optimizer:
  _target_: "$@plan.optimizer"
  _mode_: callable
num_workers: 0
quick_start: true

# For train.yaml
autoencoder:
  _target_: monai_ext.workflows.from_preset
  preset: "$@plan.autoencoder"
perceptual_weight: 0
adversarial_weight: 0
patch_size: "$@plan.patch_size"
validation_size: 256  # whole scans with their padding, as encode sees them, unless they are larger
scans_in_memory: 16

# For train_diffusion.yaml. A ControlNet takes its size from its denoiser.
body_region: null
denoiser:
  _target_: monai_ext.workflows.from_preset
  preset: "$@plan.denoiser"
  include_top_region_index_input: "@body_region"
  include_bottom_region_index_input: "@body_region"
scheduler: "$@plan.scheduler"
loss:
  _target_: "$@plan.loss"
  reduction: none
