"""From a name, path or URL to samples that can be read in any order."""
