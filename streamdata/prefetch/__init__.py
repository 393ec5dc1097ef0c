"""Making batches before the loop asks for them: downloads, threads, and the copy to a device."""
