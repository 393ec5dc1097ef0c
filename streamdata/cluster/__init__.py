"""The job around this process: its launcher, its cores, its GPU, and messages to its other ranks."""
