"""Records an update, and repeats it compiled or as a CUDA graph."""
