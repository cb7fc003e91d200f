"""The gRPC protocol between the roles of a run. `make protos` writes the stubs."""
