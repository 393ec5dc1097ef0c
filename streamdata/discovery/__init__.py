"""From a name, path or URL to shards: the registry, patterns and side files."""
