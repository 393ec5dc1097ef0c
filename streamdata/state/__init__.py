"""Where a loader is in its run: the cursor, the saved state, and fitting a saved state to the data."""
