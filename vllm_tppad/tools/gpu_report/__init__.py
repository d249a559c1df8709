"""What `vllm-tppad gpu-report` runs: every check that needs a GPU."""
