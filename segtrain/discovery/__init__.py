"""Paths: finding cases and scans by layout, pattern or table, before any is read."""
