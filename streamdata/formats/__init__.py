"""The file formats: tar shards, what their members hold, and FFCV files."""
