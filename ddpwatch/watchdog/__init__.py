"""The loop. Start at monitor.py for one tick, and at run.py for the attempts of a run."""
