"""Making one batch: reading, decoding and transforming its samples, replacing bad ones, and collating."""
