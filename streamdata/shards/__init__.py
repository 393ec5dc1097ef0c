"""Files of samples, each behind the one `Shard` protocol, and the index of what lies where in a tar."""
