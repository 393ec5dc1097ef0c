def read_all(spans: tuple[tuple[bytes, int, int, int], ...], /) -> list[memoryview | None]:
    """The bytes of each (path, descriptor or -1, offset, size), or None where they could not all be read."""
