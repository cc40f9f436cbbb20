"""Gives replayed calls the gradients that eager would."""
