"""`Program.export`: from the one call that was lowered to a project that can make any like it."""
