"""The `cutlass-ops` command."""
