"""Steps from outside a run: recordings, .npz files and Minari datasets."""
