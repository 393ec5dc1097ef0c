"""Bytes by path or URL."""
