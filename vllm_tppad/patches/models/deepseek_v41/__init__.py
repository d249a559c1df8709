"""DeepSeek-V4.1: its heads on an A100, its fused all-reduce and its Engram tables."""
