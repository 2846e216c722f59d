"""``python -m benchmarks`` prints every table of docs/performance.md for this machine."""
