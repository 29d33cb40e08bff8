"""What is watched, and how it is started and stopped."""
