"""Argument checks, atomic files, sizes and hardware. Internal: nothing here is public."""
