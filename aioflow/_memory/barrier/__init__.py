"""The barrier, which joins parts by key."""
