# An overlay for the three training configs: networks that learn on a laptop's CPU, with nothing to download.
#   python -m monai.bundle run --config_file "['configs/train.yaml', 'configs/small.yaml']" \
#     --dataset_dir scans --modality ct --output_dir run

max_steps: 400
learning_rate: 1.0e-3
warmup_steps: 10
lr_schedule: "$lambda step: max(0.05, 0.5 ** (step / 80))"
batch_size: 2
num_workers: 0
quick_start: true

# For train.yaml
autoencoder:
  _target_: monai_ext.networks.AutoencoderKlMaisi
  _mode_: callable
  spatial_dims: 3
  in_channels: 1
  out_channels: 1
  latent_channels: 4
  num_channels: [16, 16, 32]
  num_res_blocks: [0, 1, 1]  # blocks at full resolution would take most of the time
  attention_levels: [false, false, false]
  norm_num_groups: 4
perceptual_weight: 0
adversarial_weight: 0
patch_size: 32
validation_size: 96
scans_in_memory: 16

# For train_diffusion.yaml. A ControlNet takes its size from its denoiser.
body_region: false
denoiser:
  _target_: monai.apps.generation.maisi.networks.diffusion_model_unet_maisi.DiffusionModelUNetMaisi
  _mode_: callable
  spatial_dims: 3
  in_channels: 4
  out_channels: 4
  num_channels: [16, 32, 32, 64]
  num_res_blocks: 1
  attention_levels: [false, false, false, true]
  num_head_channels: [0, 0, 0, 32]
  norm_num_groups: 16
  num_class_embeds: 128
  include_spacing_input: true
  include_top_region_index_input: "@body_region"
  include_bottom_region_index_input: "@body_region"
