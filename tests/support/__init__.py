"""Helpers for every tier: real runs, scripts, stand-ins, servers and constructed samples."""
