"""What the loop needs for a job on several nodes."""
