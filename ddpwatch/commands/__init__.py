"""The commands that watch no job. Each has `main(arguments, settings) -> exit code`."""
