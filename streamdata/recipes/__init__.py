"""Ready-made loaders, each a few lines over `Loader`."""
