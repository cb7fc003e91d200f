"""Works out what settings mean, and finds their faults, before any role starts."""
