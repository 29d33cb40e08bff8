"""The verdict on a job that makes no progress, and the proofs that it can't finish."""
