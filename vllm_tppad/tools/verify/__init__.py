"""Run the real engine at two tensor-parallel sizes, and compare what they compute."""
