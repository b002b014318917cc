"""Does the quantum part matter? Variants of the user's module, trained as it is."""
