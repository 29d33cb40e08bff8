"""Measures the job's use of CPU, memory, disks and the network."""
