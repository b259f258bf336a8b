# Decode a latent cache to scans on their sources' grids, as `monai-ext decode` does.
#   python -m monai.bundle run --config_file configs/decode.yaml \
#     --weights maisi-v1 --cache_dir cache --output_dir decoded

weights: null  # the autoencoder that encoded the cache
cache_dir: null
output_dir: null
sample: false  # decode a random draw of each latent in place of its mean
seed: 0  # the same seed gives the same draw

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
  _target_: monai_ext.workflows.decode
  _mode_: callable
  weights: "@weights"
  cache_dir: "@cache_dir"
  output_dir: "@output_dir"
  sample: "@sample"
  seed: "@seed"
  runtime: "@runtime"

initialize:
- _target_: monai_ext.workflows.check_keys
  required: [weights, cache_dir, output_dir]
run:
- _target_: monai_ext.workflows.run_job
  job: "@job"
