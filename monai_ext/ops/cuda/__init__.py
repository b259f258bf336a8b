"""The back end for GPUs: cuDNN's convolutions, with Triton's kernels or PyTorch's operators between them."""
