"""The dry start: vLLM's whole start-up on the dry GPU. Tensors have shapes only, and kernels are recorded."""
