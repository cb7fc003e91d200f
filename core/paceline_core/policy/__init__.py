"""The one policy that workers, the learner, evaluation and export run. `spec` imports no torch."""
