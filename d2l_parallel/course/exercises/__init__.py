"""The markers of the exercises: a module for each chapter, and a function for each name."""
