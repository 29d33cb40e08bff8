"""--warm-restart: processes that have imported torch, ready to become the next attempt's ranks."""
