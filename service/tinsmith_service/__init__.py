"""The job API. It never imports torch: workers do the compute."""
