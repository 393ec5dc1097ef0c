"""Benchmarks. Each module with a `main` is a command: see docs/performance.md."""
