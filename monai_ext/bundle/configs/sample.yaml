# Draw new scans from a diffusion model, each as a NIfTI file with a PNG.
#   python -m monai.bundle run --config_file configs/sample.yaml \
#     --weights run/autoencoder --diffusion_weights run/diffusion --output_dir samples --count 4

weights: null  # the autoencoder: a name, a folder or a weights file
diffusion_weights: null  # a folder that train_diffusion wrote, or a file in NVIDIA's layout
output_dir: null
count: 1
seed: 0
inference_steps: null  # by default 30 for rectified flow, and 1000 for DDPM

# By default, those of the first scan that the model was trained on.
size: null  # in voxels, such as [256, 256, 128]
spacing: null  # in mm, such as [1.5, 1.5, 2.0]
modality: null
top_region_index: null  # for a model that knows body regions, such as [0, 1, 0, 0] for the chest
bottom_region_index: null

# Only for a file in NVIDIA's layout that isn't of a published model. As in train_diffusion.yaml.
denoiser: null
scheduler: null

# How the networks run. None of these changes the results, except the precision.
num_splits: 1
ranks_per_volume: null
max_memory: null
scratch_dir: null
precision: float32
device: null
compile: false

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "@num_splits"
  ranks_per_volume: "@ranks_per_volume"
  max_memory: "@max_memory"
  scratch_dir: "@scratch_dir"
  precision: "@precision"
  device: "@device"
  compile: "@compile"

job:
  _target_: monai_ext.workflows.sample
  _mode_: callable
  weights: "@weights"
  diffusion_weights: "@diffusion_weights"
  output_dir: "@output_dir"
  count: "@count"
  seed: "@seed"
  inference_steps: "@inference_steps"
  size: "@size"
  spacing: "@spacing"
  modality: "@modality"
  top_region_index: "@top_region_index"
  bottom_region_index: "@bottom_region_index"
  denoiser: "@denoiser"
  scheduler: "@scheduler"
  runtime: "@runtime"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [weights, diffusion_weights, output_dir]
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
