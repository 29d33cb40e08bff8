"""Reads the named objects' state, and puts it back."""
