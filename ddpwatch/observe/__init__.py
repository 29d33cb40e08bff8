"""Reads the machine: heartbeats, process activity, stacks and GPUs."""
