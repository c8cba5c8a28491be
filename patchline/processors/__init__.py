"""From a model's processor JSON to the frozen plan that every stage reads."""
