"""Asks the kernel what a blocked thread waits for."""
