"""Find cases and scans from a folder layout, path patterns or a table, without reading voxels."""
