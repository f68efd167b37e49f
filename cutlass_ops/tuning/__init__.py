"""`Program.tune`, and the records through which later calls find its winners."""
