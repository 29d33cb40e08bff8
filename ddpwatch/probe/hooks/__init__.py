"""The functions of Python and torch that the probe wraps, and what each wrapper notes."""
