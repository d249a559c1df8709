"""Compare the ways to run a model on some GPUs. Nothing here imports vLLM or torch."""
