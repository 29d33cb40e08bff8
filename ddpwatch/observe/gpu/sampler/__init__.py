"""Reads GPUs, in a process of its own. It needs only pynvml, and Python 3.8 or later.

`install-probe` copies it, so that the trainer's Python can run it for a sidecar without NVML.
"""
