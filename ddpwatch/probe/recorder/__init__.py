"""Reads torch's Flight Recorder."""
