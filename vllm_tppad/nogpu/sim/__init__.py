"""The simulated GPU: vLLM's CUDA worker, model classes, backends and Triton kernels, on host tensors."""
