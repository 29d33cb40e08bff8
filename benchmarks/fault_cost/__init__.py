"""The whole cost of a fault: `python -m benchmarks.fault_cost --help`."""
