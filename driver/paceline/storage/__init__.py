"""Config files, and the files of a run directory."""
