"""Reads frames and exceptions, without running any of the script's code."""
