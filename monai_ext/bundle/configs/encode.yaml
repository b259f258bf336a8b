# Bring a latent cache up to date with some scans, as `monai-ext encode` does.
#   python -m monai.bundle run --config_file configs/encode.yaml \
#     --dataset_dir scans --modality ct --weights maisi-v1 --cache_dir cache

# A folder of scans, or a datalist. With both, the relative paths in the datalist start from the folder.
dataset_dir: null
datalist: null
modality: null  # for scans whose datalist entry names none
weights: null  # the autoencoder: a name, a folder or a weights file
cache_dir: null
flips: []  # further views of each scan, such as [x] for left-right
replace: false  # discard the latents in the cache if they are of other weights or settings

# Where these are null, they follow the cache, the resumed run or the autoencoder.
spacing: null  # resample to this voxel size in mm, or native
grid: null  # pad, or maisi for the resize that NVIDIA uses
pad_to: null  # each axis is padded to a multiple of this
intensity_range: null  # [LOW, HIGH]: what becomes 0 and 1, in place of the modality's rule
max_voxels: 8589934592  # 2048 x 2048 x 2048; larger scans are refused

preprocessing:
  _target_: monai_ext.data.Preprocessing
  spacing: "@spacing"
  grid: "@grid"
  pad_to: "@pad_to"
  intensity_range: "@intensity_range"
  max_voxels: "@max_voxels"

# How the network runs. None of these changes the results, except the precision and the window.
num_splits: 1
dim_split: null  # the axis along which processes share a volume: 0, 1 or 2. By default the longest.
ranks_per_volume: null
max_memory: null
scratch_dir: null
precision: auto  # float16 on CUDA and float32 elsewhere; an existing cache keeps its own
window: null  # maisi, or [X, Y, Z]: run in overlapping windows, as NVIDIA's scripts do
device: null
compile: false

runtime:
  _target_: monai_ext.workflows.Runtime
  num_splits: "@num_splits"
  dim_split: "@dim_split"
  ranks_per_volume: "@ranks_per_volume"
  max_memory: "@max_memory"
  scratch_dir: "@scratch_dir"
  precision: "@precision"
  window: "@window"
  device: "@device"
  compile: "@compile"

job:
  _target_: monai_ext.workflows.encode
  _mode_: callable
  inputs: "$@datalist or @dataset_dir"
  dataset_dir: "@dataset_dir"
  modality: "@modality"
  weights: "@weights"
  cache_dir: "@cache_dir"
  flips: "@flips"
  replace: "@replace"
  preprocessing: "@preprocessing"
  runtime: "@runtime"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [[dataset_dir, datalist], weights, cache_dir]
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
