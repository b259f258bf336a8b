# An overlay for the three training configs: networks that learn on a laptop's CPU, with nothing to download.
#   monai-ext train autoencoder scans --modality ct --output run --small

max_steps: 1200
learning_rate: 1.0e-3
lr_decay: "$0 if @lr_schedule else 1"
batch_size: 2
warmup_steps: 10
num_workers: 0
quick_start: true

# For train.yaml
autoencoder:
  _target_: monai_ext.workflows.from_preset
  preset: small_autoencoder
perceptual_weight: 0
adversarial_weight: 0
patch_size: 32
validation_size: 256  # whole scans with their padding, as encode sees them, unless they are larger
scans_in_memory: 16

# For train_diffusion.yaml. A ControlNet takes its size from its denoiser.
body_region: null
denoiser:
  _target_: monai_ext.workflows.from_preset
  preset: small_denoiser
  include_top_region_index_input: "@body_region"
  include_bottom_region_index_input: "@body_region"
scheduler: rflow_small  # Weights that name their scheduler keep it.
