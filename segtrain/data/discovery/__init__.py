"""Finding cases and scans by layout, pattern or table, without reading a voxel."""
