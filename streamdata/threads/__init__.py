"""Threads that can be told to stop, and that never keep the program from ending."""
