"""Threads and processes that start, stop and fail cleanly. They know nothing of batches."""
