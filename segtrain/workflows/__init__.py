"""One plain function a command, joining the parts below it."""
