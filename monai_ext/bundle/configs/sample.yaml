# Draw new scans from a diffusion model, each as a NIfTI file with a picture and a record of how it was made.
#   python -m monai.bundle run --config_file configs/sample.yaml --diffusion_weights rflow-ct --output_dir samples

# rflow-ct, ddpm-ct, rflow-mr, rflow-mr-brain, a training's output_dir, a saved model, or a file in NVIDIA's layout.
diffusion_weights: null
weights: null  # its autoencoder: a name, a folder or a weights file. A published model or a run brings its own.
output_dir: null
count: 1  # for each mask
seed: 0
sampler: null  # euler or multistep; by default the model's
inference_steps: null  # by default 10 with multistep, 30 with euler, and 1000 for DDPM
guidance_scale: null  # of classifier-free guidance; by default that of a published model, or else 0 for none

# By default NVIDIA's for a published model, or else the usual ones of the model's data.
size: null  # in voxels, such as [256, 256, 128]
spacing: null  # in mm, such as [1.5, 1.5, 2.0]
modality: null
top_region_index: null  # for a model that knows body regions, such as [0, 1, 0, 0] for the chest
bottom_region_index: null
conditions: null  # values for a model's own conditions, such as {age: 70, sex: F, report: e.npy}

given: null  # for a model with given_contrasts: a scan for each of them. The result lies on their grid.
init: null  # a real scan to start from; the result gets its grid and its units
strength: null  # the share of the scheduler's time to which it is noised; by default 0.5, or 1 with inpaint
inpaint: null  # a label map; where it is 0, the result keeps the voxels of init

mask: null  # a label map for the scans to follow; they get its grid
masks: null  # a folder of label maps or a datalist, for a whole dataset with its own datalist.json
dataset_dir: null  # where that datalist's relative paths start; by default its own folder
controlnet_weights: null  # a saved ControlNet or a file. rflow-ct, ddpm-ct and a run bring their own.
fill_body: false  # where an entry has its CT too, the ControlNet sees the label 200 for the unlabelled body
lesion_labels: null  # the labels that guidance pushes towards; by default the ControlNet's own
keep_background: false  # keep what was drawn where the mask is 0, instead of making it air

# Only for a file in NVIDIA's layout that isn't of a published model. As in train_diffusion.yaml.
denoiser: null
scheduler: null

# How the networks run. None of these changes the results, except the precision and the window.
num_splits: 1
dim_split: null  # by default the longest axis
window: null  # maisi, or a size in voxels, to decode in overlapping windows as NVIDIA does
ranks_per_volume: null
max_memory: null
scratch_dir: null
precision: auto  # float16 on CUDA, and float32 elsewhere
device: null
compile: false

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "@num_splits"
  dim_split: "@dim_split"
  window: "@window"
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
  sampler: "@sampler"
  size: "@size"
  spacing: "@spacing"
  modality: "@modality"
  top_region_index: "@top_region_index"
  bottom_region_index: "@bottom_region_index"
  guidance_scale: "@guidance_scale"
  mask: "@mask"
  controlnet_weights: "@controlnet_weights"
  keep_background: "@keep_background"
  masks: "@masks"
  dataset_dir: "@dataset_dir"
  fill_body: "@fill_body"
  lesion_labels: "@lesion_labels"
  conditions: "@conditions"
  given: "@given"
  init: "@init"
  strength: "@strength"
  inpaint: "@inpaint"
  denoiser: "@denoiser"
  scheduler: "@scheduler"
  runtime: "@runtime"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [diffusion_weights, output_dir]
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
