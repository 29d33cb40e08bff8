"""Keeps a job's work across faults: its rescues, and its own checkpoints."""
