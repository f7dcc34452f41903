"""File access: whole-file reads into aligned memory, and atomic writes."""
