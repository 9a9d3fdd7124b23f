"""What both back ends share: closing, statistics, names, and each call's arguments and results."""
