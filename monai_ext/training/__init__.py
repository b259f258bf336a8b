"""The parts of the two trainings: one loop, and a recipe for each model."""
