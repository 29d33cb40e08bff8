"""torchrun, ft_launcher and ddpwatch side by side: `python -m benchmarks.peers --help`."""
