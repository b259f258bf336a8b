# Encode and decode scans without a cache, as `monai-ext reconstruct` does.
#   python -m monai.bundle run --config_file configs/inference.yaml \
#     --dataset_dir scans --modality ct --weights maisi-v1 --output_dir reconstructed

# A folder of scans, or a datalist. With both, the relative paths in the datalist start from the folder.
dataset_dir: null
datalist: null
modality: null  # for scans whose datalist entry names none
weights: null  # the autoencoder: a name, a folder or a weights file
output_dir: null
sample: false  # decode a random draw of each latent in place of its mean
seed: 0  # the same seed gives the same draw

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
precision: auto  # float16 on CUDA and float32 elsewhere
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
  _target_: monai_ext.workflows.reconstruct
  _mode_: callable
  inputs: "$@datalist or @dataset_dir"
  dataset_dir: "@dataset_dir"
  modality: "@modality"
  weights: "@weights"
  output_dir: "@output_dir"
  sample: "@sample"
  seed: "@seed"
  preprocessing: "@preprocessing"
  runtime: "@runtime"

# For `verify_net_in_out` and `ckpt_export`. The job doesn't use it.
network_def:
  _target_: monai_ext.workflows.reconstructor
  weights: "@weights"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [[dataset_dir, datalist], weights, output_dir]
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
