"""HTML pages, pictures and plots."""
