"""From labelled images and a model to a guard, without gradient steps."""
