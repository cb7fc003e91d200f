"""What joins several learners: their collectives, and the orders that the first one gives."""
