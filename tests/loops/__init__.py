"""Generates training loops, plants faults in them, and compares their results."""
