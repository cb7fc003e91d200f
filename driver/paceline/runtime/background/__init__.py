"""The driver's work beside its main loop: the fragment log, callbacks and evaluations."""
