# An overlay for the trainings' configs, with the networks of the checkpoints in the fixtures.
max_steps: 8
learning_rate: 1.0e-2
warmup_steps: 6
num_workers: 0
checkpoint_every: 100
optimizer:
  _target_: torch.optim.Adam
  _mode_: callable
  betas: [0.5, 0.9]
  eps: 1.0e-3  # Adam's own would blow up the rounding in gradients that are 0 in theory.
accumulation_steps: 2

patch_size: 16
validation_size: 8
perceptual_weight: 0
adversarial_weight: 0
autoencoder:
  _target_: monai_ext.networks.AutoencoderKlMaisi
  _mode_: callable
  spatial_dims: 3
  in_channels: 1
  out_channels: 1
  latent_channels: 4
  num_channels: [2, 2, 2]
  num_res_blocks: [1, 1, 1]
  attention_levels: [false, false, false]
  norm_num_groups: 1
denoiser:
  _target_: monai.apps.generation.maisi.networks.diffusion_model_unet_maisi.DiffusionModelUNetMaisi
  _mode_: callable
  spatial_dims: 3
  in_channels: 4
  out_channels: 4
  num_channels: [4, 4]
  num_res_blocks: 1
  attention_levels: [false, false]
  num_head_channels: 4
  norm_num_groups: 2
  num_class_embeds: 16
  include_spacing_input: true
