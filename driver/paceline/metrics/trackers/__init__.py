"""Sends a run to Weights & Biases or MLflow.

Each client runs in a process of its own. It can then be killed if it hangs, takes no turns at the
driver's GIL, and shares no state with a run that the user's script has opened.
"""
