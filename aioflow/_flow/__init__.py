"""What is built on the primitives."""
