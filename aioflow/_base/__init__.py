"""What everything else stands on: the errors, and checks of plain arguments."""
