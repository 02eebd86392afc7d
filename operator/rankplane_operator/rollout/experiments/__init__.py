"""Which ExperimentPlans run, and what stops them."""
