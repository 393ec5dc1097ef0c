"""Which sample comes when, as arithmetic: no I/O and no torch."""
