"""What the scheduler knows between rounds."""
