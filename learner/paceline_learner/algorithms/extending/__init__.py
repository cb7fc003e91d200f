"""How users build on an algorithm, and the checks of what they have built."""
