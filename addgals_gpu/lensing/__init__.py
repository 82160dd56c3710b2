"""Weak lensing: lens planes from particles, and rays traced through them."""
