"""From evidence to verdicts and decisions. Pure: no clock, no I/O."""
