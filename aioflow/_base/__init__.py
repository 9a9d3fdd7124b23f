"""What everything else stands on: errors, checks of arguments, names, closing and statistics."""
