"""Filters and joins over the columns of shards. DuckDB runs the queries, and Arrow holds the results.

Both take a while to import, so nothing imports this package before a column is asked for.
"""
