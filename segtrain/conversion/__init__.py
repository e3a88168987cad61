"""A corrected mask on its way back to DICOM: its classes, their names, and the format."""
