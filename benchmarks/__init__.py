"""Side-by-side ratios. Each module has `run_benchmark()`; `python -m benchmarks` runs them all."""
