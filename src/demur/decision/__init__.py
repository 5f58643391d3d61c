"""From OOD scores and class probabilities to the decision to accept or defer. Nothing here imports torch."""
