"""What ddpwatch costs a job that keeps a GPU busy: `python -m benchmarks.gpu`."""
