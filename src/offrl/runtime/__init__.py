"""The machine: errors, files, processes, devices and progress."""
