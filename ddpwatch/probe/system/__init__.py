"""Reads the process's limits and files from the operating system."""
