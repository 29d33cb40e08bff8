"""Trouble in a job that still makes progress."""
