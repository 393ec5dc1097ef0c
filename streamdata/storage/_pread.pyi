def read_all(spans: tuple[tuple[bytes, int, int], ...], /) -> list[memoryview | None]:
    """The bytes of each (path, offset, size), or None where they could not all be read."""
