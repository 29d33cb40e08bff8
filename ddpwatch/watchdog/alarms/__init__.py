"""Watches a running job for trouble other than hangs and crashes."""
