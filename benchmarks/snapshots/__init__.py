"""What snapshots cost: `python -m benchmarks.snapshots`."""
