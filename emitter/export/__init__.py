"""The files of an exported project, from its description."""
