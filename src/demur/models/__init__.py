"""Feature extractors, the features that they compute, and the classifier heads that are fitted on them."""
