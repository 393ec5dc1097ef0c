"""The loader: batches, workers, state and transfer to a device."""
