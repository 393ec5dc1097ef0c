"""Writing FFCV files and tar shards."""
