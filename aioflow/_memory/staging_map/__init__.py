"""The staging map, whose readers wait for a key."""
