"""Each module is a stage, with a function `run(report)`."""
