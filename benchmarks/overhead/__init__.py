"""What watching costs a healthy job: `python -m benchmarks.overhead --help`."""
