"""Keeps compiled programs between processes: in the compile cache, and in exported files."""
