"""--notify and --on-incident."""
