"""The `streamdata` command."""
