"""The `lightning-swap` command."""
