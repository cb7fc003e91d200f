"""What is done with a trained run: act, evaluate, plot and export."""
