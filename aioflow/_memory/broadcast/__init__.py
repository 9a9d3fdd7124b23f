"""The broadcast group, whose members meet in rounds."""
