"""Speed and memory beside MONAI, measured in one run. `python -m benchmarks --help` says how."""
