"""Readers, which convert to the product's units, and writers."""
