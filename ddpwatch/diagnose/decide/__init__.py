"""When to report, end or restart a job."""
