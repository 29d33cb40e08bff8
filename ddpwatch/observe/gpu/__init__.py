"""GPU readings: NVML in a process of its own, and Xids from the kernel log."""
