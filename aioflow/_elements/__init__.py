"""What an element is: its dtypes and shapes, and how values are checked and cast."""
