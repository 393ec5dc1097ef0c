def walk(descriptor: int, at: int, length: int, largest: int, /) -> tuple[list[tuple[str, int, int]], int]:
    """The ordinary members from byte `at` of a file of `length` bytes, and where the next header is."""
