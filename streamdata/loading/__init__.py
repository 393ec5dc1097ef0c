"""`Loader`, and the way of a batch: schedule, read, decode, transform, replace bad samples, collate, device."""
