"""tinker-cookbook, unchanged, on stand-ins for the models and data sets that it names."""
