"""Finds the job's processes, and tells which of them are ranks."""
