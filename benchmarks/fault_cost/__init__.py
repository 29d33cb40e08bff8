"""The whole cost of a fault, and of rescue: `python -m benchmarks.fault_cost --help`."""
