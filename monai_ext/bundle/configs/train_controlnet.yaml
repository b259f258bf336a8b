# Train a ControlNet by NVIDIA's recipe, into output_dir/controlnet. The same command resumes a stopped run.
#   python -m monai.bundle run --config_file configs/train_controlnet.yaml \
#     --cache_dir cache --diffusion_weights run/diffusion --output_dir run
_training: controlnet  # the declared settings that check_keys holds the values against

cache_dir: null  # Each scan in it needs a `label` in its datalist entry.
diffusion_weights: null  # the model to steer: a name such as rflow-ct, a folder, or a file in NVIDIA's layout
output_dir: null
controlnet_weights: null  # to fine-tune: a name, a folder or a file. By default it starts from the denoiser's weights.
weights: null  # the autoencoder, which decodes the pictures; by default the one in output_dir
dataset_dir: null  # where the label maps' relative paths start, if they have moved since the scans were encoded
quick_start: false  # initial weights for a training of a few hundred steps

# Only for diffusion_weights in NVIDIA's layout that aren't of a published architecture. As in train_diffusion.yaml.
denoiser: null
scheduler: null  # rflow or ddpm, for a file that doesn't name its scheduler

weighted_loss_label: []  # labels whose voxels count more in the loss, such as those of small tumours
weighted_loss: 100  # how many times more they count; 1 or less turns that off
lesion_labels: null  # labels that guidance pushes towards; by default those of controlnet_weights or a resumed run
contrastive_weight: 0  # the weight of a loss that sets those lesions off from healthy tissue; NVIDIA's is 0.01
fill_body: null  # give the unlabelled body of each CT the label 200; a resumed run keeps its own
loss:
  _target_: torch.nn.L1Loss
  reduction: none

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
  _target_: torch.optim.AdamW
  _mode_: callable
handlers: []  # MONAI or ignite handlers for the trainer
val_handlers: []  # and for the evaluator

# How the networks run
gradient_checkpointing: false  # recompute each block in the backward pass, to save memory
precision: auto  # float16 on CUDA and float32 elsewhere; a resumed run keeps the one that it had
device: null  # such as cpu or cuda:1; by default a GPU if there is one

runtime:
  _target_: monai_ext.workflows.Runtime
  precision: "@precision"
  device: "@device"

# The objects. Handlers and overlays can refer to them, and an overlay can change or replace them.
latents:
  _target_: monai_ext.workflows.TrainingLatents
  cache_dir: "@cache_dir"
  weights: "@weights"
  diffusion_weights: "@diffusion_weights"
  output_dir: "@output_dir"
  dataset_dir: "@dataset_dir"
  runtime: "@runtime"
_plans_networks: false  # The overlay `small` takes much more from the plan than this file does.
plan:
  _target_: monai_ext.workflows.plan_diffusion
  name: controlnet
  shapes: "$@latents.dataset('training').shapes"
  diffusion_weights: "@diffusion_weights"
  output_dir: "@output_dir"
  runtime: "@runtime"
  small: "@_plans_networks"
diffusion_model:  # It stays frozen.
  _target_: monai_ext.workflows.build_diffusion_model
  latents: "@latents"
  diffusion_weights: "@diffusion_weights"
  denoiser: "@denoiser"
  scheduler: "@scheduler"
controlnet:  # Its architecture follows from the denoiser's.
  _target_: monai_ext.workflows.build_controlnet
  latents: "@latents"
  diffusion_model: "@diffusion_model"
  controlnet_weights: "@controlnet_weights"
  quick_start: "@quick_start"
  fill_body: "@fill_body"
  seed: "@seed"
network: "$@controlnet.network"
network_optimizer:
  _target_: monai_ext.training.build_optimizer
  definition: "@optimizer"
  params: "$@network.parameters()"
  lr: "@learning_rate"

load_label:
  _target_: monai_ext.data.LoadAlignedLabeld
  dataset_dir: "@dataset_dir"
  fill_body: "$@controlnet.data['fill_body']"
dataset:  # a LatentDataset whose latents are unscaled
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
  _target_: monai_ext.training.ControlNetTrainer
  controlnet: "@controlnet"
  diffusion_model: "@diffusion_model"
  optimizer: "@network_optimizer"
  loss: "@loss"
  weighted_loss_label: "@weighted_loss_label"
  weighted_loss: "@weighted_loss"
  lesion_labels: "@lesion_labels"
  contrastive_weight: "@contrastive_weight"
  lr_decay: "@lr_decay"
  ema_decay: "@ema_decay"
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
  required: [cache_dir, diffusion_weights, output_dir]
- _target_: monai_ext.training.batches.set_seed  # for a network of your own
  seed: "@seed"
run:
- _target_: monai_ext.workflows.run_job
  job: "$@trainer.run"
