"""The back ends for CPUs: native code where it could be built, and PyTorch's operators everywhere else."""
