"""Notices a job that trains on less data than it seems to."""
