"""What `vllm-tppad bench` times: the ways to use N devices, the all-reduce, and one layer."""
