"""Waiting: the seam that every waiting call implements, lines of waiters, and the drivers."""
