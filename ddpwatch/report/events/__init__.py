"""Events, as log lines in the run's folder, on stderr and at collectors."""
