"""Train 3D and 2.5D U-Nets on medical scans."""
